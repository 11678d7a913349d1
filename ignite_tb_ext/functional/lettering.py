"""The font of the pictures that have words in them."""

import math
from functools import cache
from typing import Any

from PIL import ImageFont

FONT_SIZE = 12  # pixels


@cache
def font() -> Any:
    """Pillow's own font has little beyond ASCII, so one of the system's is preferred."""
    for name in ("DejaVuSans.ttf", "Arial Unicode.ttf", "arial.ttf"):
        try:
            return ImageFont.truetype(name, FONT_SIZE)
        except (OSError, ImportError):
            continue
    return ImageFont.load_default(FONT_SIZE)


def text_width(text: str) -> int:
    """The text's width in pixels."""
    return math.ceil(float(font().getlength(text)))
