from pathlib import PurePosixPath

import pytest

from ignite_tb_ext._secrets import learn, redacted


@pytest.mark.parametrize(
    "name",
    [
        *("hf_token", "HF_TOKEN", "accessToken", "token", "wandb_api_key", "apikey", "wandb_key"),
        *("db.password", "passwd", "db_pass", "AWS_SECRET_ACCESS_KEY", "client-secret", "key"),
        *("Authorization", "auth", "slack_webhook_url", "credentials", "sentry_dsn"),
    ],
)
def test_a_value_under_such_a_name_is_redacted_at_any_depth(name):
    assert redacted({"a": [{"b": {name: "Zq81x"}}]}) == {"a": [{"b": {name: "***"}}]}


def test_a_list_of_tokens_and_a_password_with_a_slash_are_redacted():
    given = {"hf_tokens": ["Zq81x"], "db": "mysql://bob:Zq/81x@host/a", "web": "http://h:80/a@b"}
    assert redacted(given) == given | {"hf_tokens": "***", "db": "mysql://bob:***@host/a"}


def test_a_long_random_value_is_redacted_wherever_its_name_has_such_a_word():
    secret = "0f3a" * 8
    given = dict.fromkeys(["hf_token_read", "db_pw", "jwt", "wandb_api", "label_key"], secret + "x")
    given["tokens"] = {"hub": secret + "y"}
    assert redacted(given) == dict.fromkeys(given, "***")
    assert redacted(f"api_key: {secret}\nmissing key: Bias") == "api_key: ***\nmissing key: Bias"


def test_a_password_may_be_a_number_and_credentials_a_dict():
    given = {"password": 1234, "credentials": {"id": "a"}, "auth": ["bob", "b"]}
    assert redacted(given) == dict.fromkeys(given, "***")


def test_ordinary_settings_stay():
    settings = {
        "max_tokens": 512,
        "tokenizer": "bert-base-uncased",
        "special_tokens": ["<s>", "hello"],
        "pad_token": "<pad>",
        "mask_token": "MASK",
        "auth": "none",
        "eos_token_id": 2,
        "cls_token": True,
        "use_auth_token": False,
        "hf_token": None,
        "label_key": "label",
        "monitor_key": "val_top1",
        "metric_key": "valid/recall@10",
        "token_cache": "/cache/9f86d081884c7d659a2feaa0c55ad015/train.bin",
        "api": {"retries": 3, "revision": "9f86d081884c7d659a2feaa0c55ad015"},
        "conv_pw": [4, 8],
        "error": "Missing key: encoder.layer.0.attention.weight",
        "image_key": "T1w",
        "text_key": "sentence1",
        "monkey": {"species": "Macaque"},
        "keys": ["image", "label"],
        "high_pass": 40,
        "passes": "two",
        "author": "Ada",
        "model": "hf_bert_base_uncased_finetuned",
        "data": "abfs://container@account.example/a?version=2",
        "mail": "a@example.org",
    }
    assert redacted(settings) == settings


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("sftp://bob:p@ss:w0rd@host:22/a@b", "sftp://bob:***@b"),
        ("simplecache::ftp://:pw@host/a", "simplecache::ftp://:***@host/a"),
        ("https://Zq81x@git.example/a", "https://***@git.example/a"),
        ("https://a.example/f?sv=1&sig=Zq%2F81&sp=r", "https://a.example/f?sv=1&sig=***&sp=r"),
        ("a?X-Amz-Signature=0f3&X-Amz-Expires=9", "a?X-Amz-Signature=***&X-Amz-Expires=9"),
        ("login(token='a B c', retries=3)", "login(token='***', retries=3)"),
        ('TOKEN = "Zq81x"', 'TOKEN = "***"'),
        ("{'password': 'x', 'user': 'bob'}", "{'password': '***', 'user': 'bob'}"),
        ("run --hf-token Zq81x --lr 1 --api-key=k9", "run --hf-token *** --lr 1 --api-key=***"),
        ("Authorization: Bearer abcdefgh123", "Authorization: Bearer ***"),
        ("it has hf_" + "aB1" * 11 + " here", "it has *** here"),
        ("https://hooks.slack.com/services/T0/B0/x9", "https://hooks.slack.com/***"),
        ("sorted(a, key=len) if token == 3", "sorted(a, key=len) if token == 3"),
    ],
)
def test_in_a_text(text, expected):
    assert redacted(text) == expected


def test_a_secret_that_is_known_needs_no_name(monkeypatch):
    monkeypatch.setenv("SOME_API_KEY", "from-the-environment")
    monkeypatch.setenv("PWD", "/the/working/directory")
    learn({"client_kwargs": {"secret": "from-the-options"}, "password": "short"})
    text = "from-the-environment from-the-options short /the/working/directory"
    assert redacted(text) == "*** *** short /the/working/directory"


@pytest.mark.parametrize(
    "setting",
    [
        [["Authorization", "Zq1xK9vLm2"]],
        [{"name": "API_KEY", "value": "Zq1xK9vLm2"}],
        "db:\n  password: Zq1xK9vLm2\n",
        str(PurePosixPath("s3://user:Zq1xK9vLm2@host/x")),
    ],
)
def test_a_secret_whose_name_is_no_key(setting):
    assert "Zq1x" not in str(redacted({"setting": setting}))


@pytest.mark.parametrize("setting", [["cookie", "ice cream"], "loss_per_token: 2.31\nkey: lr0\n"])
def test_what_only_looks_like_a_header_or_a_yaml_secret_stays(setting):
    assert redacted({"setting": setting}) == {"setting": setting}
