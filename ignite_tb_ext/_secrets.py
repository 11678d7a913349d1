"""Redaction of keys, tokens and passwords, for all that the library writes or prints by itself.

A secret is known by the name that it goes under, or by its place in a URL. Once it is known, it is
also redacted where it appears without its name, as in the message of an exception.
"""

import os
import re
from collections.abc import Mapping
from typing import Any

REDACTED = "***"

_SECRET_NAME = re.compile(
    r"passw(or)?d|passphrase|secret(?!ar)|credential|webhook|authorization|cookie"
    r"|(api|access|account|private|license)_?keys?|connection_?string"
)
_SECRET_UNLESS_NUMBER = re.compile(r"(^|_)(pwd?|pass|jwt|auth|dsn|sig|signature)$")
# Also the names of harmless settings, such as `pad_token="<pad>"` and `label_key="label"`.
_HARMLESS_VALUES = {
    "token": re.compile(r"[<\[].*[>\]]|.{0,2}"),
    "key": re.compile(r"[a-z_/ ]{0,24}|[a-z]{1,10}[_/][a-z_/]{1,12}@?\d{1,2}"),
}
_OF_A_VOCABULARY = re.compile(
    r"(^|_)(pad|mask|[be]os|unk|sep|cls|class|start|end|stop|special|new|placeholder)_token$"
)
_OF_A_BATCH = re.compile(r"(^|_)(label|target|text|image|input|output|metric|monitor)_key$")
_NEAR_A_SECRET = re.compile(r"(^|_)(api|key|token)s?(_|$)")
_RANDOM = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{20}")
_LETTERS_AND_DIGITS = re.compile(r"(?=[A-Za-z]*\d)(?=\d*[A-Za-z])[A-Za-z0-9]{8}")
_WORD_BREAK = re.compile(r"(?<=[a-z])(?=[A-Z])|[^A-Za-z0-9]+")

_BY_PLACE = re.compile(
    r"(://?[^\s/:@]*:)(?!\d+[/?#])[^\s'\"]+(?=@)"  # user:password@host; a Path has one slash
    r"|(https?://)[^\s/:@]+(?=@)"  # token@host
    r"|(\bBearer )[\w.~+/=-]{8,}"
    r"|(://hooks\.slack\.com/|/api/webhooks/|://api\.telegram\.org/bot)[\w/:-]+"
    r"|()\b(?:hf_|gh[pousr]_|github_pat_|sk-|xox[a-z]-)(?=[\w-]*[A-Z])[A-Za-z0-9][\w-]{19,}"
)
_BY_NAME = re.compile(
    r"""(?<![\w-])(--[\w-]+ (?=[^-\s])|[\w-]+(?:=(?!=)|['"]: ?| = (?=['"])"""
    r"|: (?=[\w+/-]*[A-Za-z0-9]{20})"  # as in YAML
    r"|(?:(?<=password)|(?<=secret)|(?<=api_key)): (?=\S+\n)))"
    r"""(?=("[^"\n]*"|'[^'\n]*'|[^\s,;&)}'"]+))"""
)
_SHORTEST_KNOWN = 8  # a shorter secret may be an ordinary word in another place

_known: set[str] = set()


def is_secret(name: object, value: object) -> bool:
    if value is None or isinstance(value, bool) or not isinstance(name, str):
        return False
    if isinstance(value, str) and value.lower() in ("", "none"):
        return False
    name = _WORD_BREAK.sub("_", name).lower()
    if _SECRET_NAME.search(name):
        return not isinstance(value, float)
    if _SECRET_UNLESS_NUMBER.search(name):
        parts = value if isinstance(value, list | tuple) else [value]
        return not all(isinstance(part, int | float) for part in parts)
    if isinstance(value, list | tuple):
        return any(is_secret(name.removesuffix("s"), item) for item in value)
    if isinstance(value, dict) and name in ("keys", "tokens"):
        return any(is_secret(f"{name}_{key}", item) for key, item in value.items())
    if not isinstance(value, str):
        return False
    is_path = value.startswith(("/", "./", "~/"))
    if _NEAR_A_SECRET.search(name) and not is_path and _RANDOM.search(value):
        return True
    return not (_OF_A_VOCABULARY.search(name) or _OF_A_BATCH.search(name)) and any(
        name.endswith(ending) and not harmless.fullmatch(value)
        for ending, harmless in _HARMLESS_VALUES.items()
    )


def learn(settings: Mapping[Any, Any], depth: int = 3) -> None:
    """Have the secrets among these values redacted from now on, wherever they appear."""
    for name, value in list(settings.items()):
        if type(value) is str and len(value) >= _SHORTEST_KNOWN and is_secret(name, value):
            _known.add(value)
        elif type(value) is dict and depth and len(value) <= 1000:
            learn(value, depth - 1)


def redacted(value: Any) -> Any:
    """A copy without secrets, of a text or of dicts and lists at any depth."""
    # The shell keeps the working directory in `PWD`.
    learn({name: text for name, text in os.environ.items() if name != "PWD"})
    if isinstance(value, dict):
        learn(value)
    return _redacted(value)


def _redacted(value: Any, name: object = None) -> Any:
    if is_secret(name, value):
        return REDACTED
    if isinstance(value, dict):
        names = {"value": value.get("name", value.get("key"))}  # as in a container's environment
        return {_redacted(k): _redacted(item, names.get(k) or k) for k, item in value.items()}
    if isinstance(value, list):  # a value follows its name in a command line, and in a header
        is_pair = len(value) == 2 and _LETTERS_AND_DIGITS.search(str(value[1]))
        options = [None, *(x if is_pair or str(x).startswith("--") else None for x in value)]
        return list(map(_redacted, value, options))
    return _redacted_text(value) if isinstance(value, str) else value


def _redacted_text(text: str) -> str:
    for secret in sorted(_known, key=len, reverse=True):
        text = text.replace(secret, REDACTED)
    text = _BY_PLACE.sub(lambda match: match[match.lastindex or 0] + REDACTED, text)
    for match in reversed(list(_BY_NAME.finditer(text))):
        name, value = match[1].strip("'\":= "), match[2].strip("'\"")
        if is_secret(name, value) and value not in ("True", "False", "None"):
            start = text.find(value, match.end())
            text = text if start < 0 else text[:start] + REDACTED + text[start + len(value) :]
    return text
