"""Users' text in TensorBoard's Markdown, shown as it was typed."""

import re

# What Markdown or HTML would act on: anywhere, at the start, or as a run of blanks.
_SPECIAL = re.compile(r"[\\`*\[\]<>&|~#\t]|(?<![^\W_])_|_(?![^\W_])|^[-+=]|(?<=\d)\.(?= |$)|^ |  +")


def inline(text: str) -> str:
    """`text` on one line of Markdown, such as a table's cell."""
    return "<br>".join(_SPECIAL.sub(_as_entities, line) for line in text.splitlines())


def block(text: str) -> str:
    """`text` as a whole page. Several lines keep their alignment."""
    if len(text.splitlines()) <= 1:
        return inline(text)
    longest = max(map(len, re.findall("`+", text)), default=0)
    fence = "`" * max(3, longest + 1)
    return f"{fence}\n{text}\n{fence}"


def _as_entities(match: re.Match[str]) -> str:
    return "".join("&nbsp;" if each == " " else f"&#{ord(each)};" for each in match[0])
