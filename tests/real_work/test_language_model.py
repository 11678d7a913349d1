import math
import re
import subprocess
import time

import pytest
import torch
import torch.nn.functional as F

from ignite_tb_ext import GradientAccumulation, GradientStats, predict, summary
from tests.examples import scripts
from tests.support import (
    assert_identical,
    gradients_of,
    read_events,
    read_scalars,
    relative_error,
    values,
)

pytestmark = pytest.mark.slow

NAME = "distilbert/distilgpt2"


@pytest.fixture(scope="module")
def example(load_example):
    return load_example("language_model", needs="transformers")


@pytest.fixture(scope="module")
def tokenizer(example):
    try:
        tokenizer = example.AutoTokenizer.from_pretrained(NAME)
    except OSError as error:
        pytest.skip(f"cannot download {NAME}: {error}")
    tokenizer.pad_token = tokenizer.eos_token
    return tokenizer


@pytest.fixture(scope="module")
def tiny(example, tokenizer, tmp_path_factory):
    """A folder with the same architecture in small, for what takes many steps."""
    folder = tmp_path_factory.mktemp("tiny")
    small = tokenizer.train_new_from_iterator([example.topics["execmodel"]], vocab_size=400)
    small.save_pretrained(folder)
    from transformers import GPT2Config, GPT2LMHeadModel

    torch.manual_seed(0)
    end = small.eos_token_id
    sizes = {"n_embd": 16, "n_layer": 1, "n_head": 2, "n_positions": 64}
    config = GPT2Config(vocab_size=len(small), bos_token_id=end, eos_token_id=end, **sizes)
    GPT2LMHeadModel(config).save_pretrained(folder)
    return folder


def mean_loss(model, samples):
    """Per predicted token, from each passage's logits: no padding, and no loss of the model's."""
    total, count = 0, 0
    for sample in samples:
        ids = torch.tensor(sample["input_ids"])
        total = total + F.cross_entropy(model(ids[None]).logits[0, :-1], ids[1:], reduction="sum")
        count += len(ids) - 1
    return total / count


def saved_weights(example, folder):
    return example.AutoModelForCausalLM.from_pretrained(folder / "model").state_dict()


def test_eight_micro_batches_give_one_big_batch_s_update(example, tokenizer, sink):
    no_dropout = dict.fromkeys(["attn_pdrop", "embd_pdrop", "resid_pdrop"], 0.0)
    model = example.AutoModelForCausalLM.from_pretrained(NAME, **no_dropout)
    pad = example.DataCollatorForSeq2Seq(tokenizer)
    ids = tokenizer(example.topics["assert"])["input_ids"]
    lengths = [2, 3, 12, 9, 2, 2, 4, 7, 3, 2, 11, 2, 5, 5, 2, 8]
    pieces = [ids[3 * index :][:length] for index, length in enumerate(lengths)]
    samples = [{"input_ids": piece, "labels": piece} for piece in pieces]

    big = pad(samples)
    logits = model(big["input_ids"], attention_mask=big["attention_mask"]).logits
    F.cross_entropy(logits[:, :-1].flatten(0, 1), big["labels"][:, 1:].flatten()).backward()
    expected = gradients_of(model.named_parameters())
    before = {name: parameter.detach().clone() for name, parameter in model.named_parameters()}

    trainer = example.language_trainer(model, torch.optim.SGD(model.parameters(), lr=1))
    GradientAccumulation(8).attach(trainer)
    GradientStats(sink, every=8).attach(trainer)
    trainer.run([pad(samples[start : start + 2]) for start in range(0, 16, 2)])

    moved = {name: before[name] - after.detach() for name, after in model.named_parameters()}
    assert relative_error(moved, expected) < 1e-4
    norm = math.hypot(*(each.norm(dtype=torch.float64) for each in expected.values()))
    assert sink.scalars["model/gradients/global_norm"] == [(8, pytest.approx(norm, rel=1e-4))]


def test_distilgpt2_learns_and_its_tied_weights_are_logged_once(example, tokenizer, tmp_path):
    text = tmp_path / "verse.txt"
    text.write_text("\n\n".join("Gradients flow" + " on" * (n % 3) for n in range(10)))
    options = f"--text {text.name} --log-dir . --epochs 1 --batch-size 3 --accumulate 2"
    result = scripts.run("language_model.py", *options.split(), cwd=tmp_path)

    before, after = map(float, re.findall(r"Perplexity \w+: (\S+)", result.stdout))
    assert after < before
    assert read_scalars(tmp_path)["valid/perplexity"] == [(3, pytest.approx(after, abs=0.01))]
    model = example.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    assert model.lm_head.weight is model.transformer.wte.weight
    events = read_events(tmp_path)
    logged = [events.Histograms(tag) for tag in events.Tags()["histograms"]]
    assert len(logged) == len(model.state_dict()) - 1 == 76
    assert sum(each.histogram_value.num for (each,) in logged) == 81_912_576


def test_the_check_of_accumulation_tells_it_from_dividing_the_loss(example, tiny, capsys):
    example.main(example.parse_args(["--model", str(tiny), "--check-accumulation"]))
    ours, divided = map(float, re.findall(r"update with .*: (\S+)", capsys.readouterr().out))
    assert ours < 1e-5
    assert divided > 0.05


def test_a_killed_fp16_run_resumes_inside_a_window_as_the_same_run(example, tiny, tmp_path):
    options = ["--model", str(tiny), *["--precision", "fp16", "--lr", "0.01", "--save-every", "7"]]
    whole, cut = tmp_path / "whole", tmp_path / "cut"
    scripts.run("language_model.py", *options, "--log-dir", whole, cwd=tmp_path)

    command = scripts.command("language_model.py", *options, "--log-dir", cut)
    with subprocess.Popen(command, cwd=tmp_path, env=scripts.variables()) as process:
        while process.poll() is None and not any(cut.glob("checkpoints/*[0-9].pt")):
            time.sleep(0.002)
        process.kill()
    assert not (cut / "model").exists()
    result = scripts.run("language_model.py", *options, "--log-dir", cut, cwd=tmp_path)

    assert "exactly the same run" not in result.stderr
    _, second_start = sorted(cut.glob("events.*"))
    assert read_scalars(second_start)["train/loss"][0][0] > 7  # it did not begin again
    assert_identical(saved_weights(example, cut), saved_weights(example, whole))
    expected, resumed = read_scalars(whole), read_scalars(cut)
    for tag in ("train/loss_smoothed", "valid/loss", "model/hyperparameters/loss_scale"):
        assert resumed[tag] == expected[tag]


def test_two_ranks_count_each_held_out_token_once(example, tiny, tmp_path):
    options = ["--model", tiny, *["--lr", "0.01", "--epochs", "1", "--log-dir", "."]]
    scripts.run("language_model.py", *options, cwd=tmp_path, ranks=2)
    model = example.AutoModelForCausalLM.from_pretrained(tmp_path / "model")
    _, held_out = example.passages(None, example.AutoTokenizer.from_pretrained(tiny), 48)
    (logged,) = values(read_scalars(tmp_path)["valid/loss"])
    assert logged == pytest.approx(mean_loss(model, held_out).item(), rel=1e-5)


def test_a_tokenizer_s_output_is_a_batch_for_predict_and_summary(example, tiny):
    model = example.AutoModelForCausalLM.from_pretrained(tiny)
    batch = example.AutoTokenizer.from_pretrained(tiny)(["a name", "a name"], return_tensors="pt")
    logits = predict(model, batch, model_transform=lambda output: output.logits)
    assert_identical(logits, model(**batch).logits.detach())
    assert f"{model.num_parameters():,} parameters" in str(summary(model, **batch))


@pytest.mark.parametrize(
    ("content", "message"),
    [(None, "Cannot read"), (b"PK\3\4\0", "no plain text"), (b"One line.", "a longer --text")],
)
def test_a_wrong_text_names_the_fix(example, tokenizer, tmp_path, content, message):
    if content is not None:
        (tmp_path / "text").write_bytes(content)
    with pytest.raises(SystemExit, match=message):
        example.passages(tmp_path / "text", tokenizer, 48)


def test_a_branch_cools_down_from_a_run_at_a_constant_rate(example, tiny, tmp_path):
    def rates(folder, *options):
        common = ["--model", tiny, "--lr", "0.01", "--log-dir", folder]
        scripts.run("language_model.py", *common, *options, cwd=tmp_path)
        return read_scalars(tmp_path / folder)["model/hyperparameters/lr"]

    source = rates("long", "--decay", "0", "--keep-epochs")
    first = min((tmp_path / "long" / "checkpoints").glob("*.pt"))
    branch = rates("cool", "--decay", "0.5", "--start-from", first)
    assert source[-1][1] == pytest.approx(0.01)
    assert branch[0][0] > int(first.stem.partition("-")[2])
    assert branch[-1][0] == source[-1][0]
    assert [rate for _, rate in branch] == sorted((rate for _, rate in branch), reverse=True)
    assert branch[-1][1] < 0.002


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
def test_a_text_is_read_as_it_was_written(example, tmp_path, encoding, newline):
    text = "A café,\n  indented.\n\n" * 10
    (tmp_path / "text").write_text(text, encoding, newline=newline)
    train, held_out = example.passages(tmp_path / "text", lambda s, **_: {"input_ids": s}, 48)
    assert "".join(sample["input_ids"] for sample in train + held_out) == text
