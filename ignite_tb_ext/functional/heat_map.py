"""A heat map of named rows over time, on a logarithmic colour scale."""

import math
from collections.abc import Sequence
from functools import lru_cache

import numpy as np
import PIL.Image
from PIL import ImageDraw

from ignite_tb_ext.functional.lettering import font, text_width
from ignite_tb_ext.functional.values import Array

# Cells are base-10 logarithms, so zero is minus infinity. These two stand for no number.
NOT_FINITE, ABSENT = math.inf, math.nan

# Evenly spaced colours of viridis, from low to high.
_VIRIDIS = np.array(
    [(68, 1, 84), (65, 68, 135), (42, 120, 142), (34, 168, 132), (122, 209, 81), (253, 231, 37)]
)
_MARKS = {1: (200, 200, 200), 2: (0, 0, 0), 3: (235, 40, 40)}  # by `_kinds`
_FEWEST_DECADES = 2  # so that a healthy run's noise does not look dramatic

# In pixels. TensorBoard shrinks a picture to its card, so one of a few rows is kept that small.
_WIDTH, _HEIGHT, _TALLEST_ROW, _LOWEST_ROW = 256, 900, 24, 2
_LINE, _GAP, _TOP, _BOTTOM, _SCALE_WIDTH = 13, 6, 24, 42, 64
_LONGEST_NAME = 44  # characters


def heat_map(
    logs: Array, names: Sequence[str], ends: Sequence[int], *, title: str, absent: str
) -> Array:
    """Draw the picture, as a uint8 array of shape `(H, W, 3)`.

    Args:
        logs: The logarithms of the values, of shape `(len(names), len(ends))`.
        names: Of the rows. If not all fit, those of marked rows come first.
        ends: The iteration at which each column ends. The first starts at zero.
        title: What the values are.
        absent: What `ABSENT` means, for the key.
    """
    row_height = min(max(_HEIGHT // len(names), _LOWEST_ROW), _TALLEST_ROW)
    row_height = max(row_height, 3 * _TALLEST_ROW // len(names))  # room for the colour scale
    kinds, (low, high) = _kinds(logs), _decades(logs)
    colours = _coloured((np.where(kinds == 0, logs, low) - low) / (high - low))
    for kind, colour in _MARKS.items():
        colours[kinds == kind] = colour
    column_at = np.searchsorted(ends, (np.arange(_WIDTH) + 0.5) * ends[-1] / _WIDTH)
    cells = colours[:, column_at].repeat(row_height, axis=0)

    labelled = _rows_to_name(kinds, row_height)
    labels = _labels(tuple((row, names[row]) for row in labelled), row_height, len(cells))
    scale = _scale(low, high, min(len(cells), 300))

    left, bottom = labels.width, _TOP + len(cells)
    picture = PIL.Image.new("RGB", (left + _WIDTH + _SCALE_WIDTH, bottom + _BOTTOM), "white")
    picture.paste(labels, (0, _TOP - _LINE))
    picture.paste(PIL.Image.fromarray(cells), (left, _TOP))
    picture.paste(scale, (left + _WIDTH + _GAP, _TOP - _GAP))
    draw = ImageDraw.Draw(picture)
    draw.text((left, _GAP - 2), title, "black", font())
    _draw_time_axis(draw, left, bottom, ends[-1])
    for kind, meaning in {1: absent, 2: "zero", 3: "NaN or Inf"}.items():
        if (kinds == kind).any():
            top = bottom + _BOTTOM - _LINE - 3
            draw.rectangle((left, top, left + _LINE - 1, top + _LINE - 1), _MARKS[kind])
            draw.text((left + _LINE + 4, top + _LINE // 2), meaning, "black", font(), anchor="lm")
            left += text_width(meaning) + _LINE + 3 * _GAP
    return np.array(picture)


def _kinds(logs: Array) -> Array:
    """0 for a number, 1 for `ABSENT`, 2 for zero and 3 for `NOT_FINITE`."""
    return np.select([np.isnan(logs), logs == -math.inf, logs == NOT_FINITE], [1, 2, 3], 0)


def _decades(logs: Array) -> tuple[int, int]:
    finite = logs[np.isfinite(logs)]
    high = math.ceil(finite.max()) if finite.size else 0
    low = math.floor(finite.min()) if finite.size else 0
    return min(low, high - _FEWEST_DECADES), high


def _coloured(shares: Array) -> Array:
    stops = np.linspace(0, 1, len(_VIRIDIS))
    channels = [np.interp(shares, stops, channel) for channel in _VIRIDIS.T]
    return np.stack(channels, axis=-1).round().astype(np.uint8)


def _rows_to_name(kinds: Array, row_height: int) -> list[int]:
    """The rows to label, as many as fit.

    First come those at which a mark begins or ends, and then evenly spaced ones.
    """
    marked = kinds.max(axis=1)
    around = np.pad(marked, 1)
    begins, ends = (marked > 0) & (marked != around[:-2]), (marked > 0) & (marked != around[2:])
    wanted = [*np.flatnonzero(begins), *np.flatnonzero(ends), 0, len(kinds) - 1, *range(len(kinds))]
    reach, is_free, chosen = math.ceil(_LINE / row_height), np.ones(len(kinds), bool), []
    for row in map(int, wanted):
        if is_free[row]:
            is_free[max(row - reach + 1, 0) : row + reach] = False
            chosen.append(row)
    return sorted(chosen)


@lru_cache(maxsize=8)  # letters take most of the time, and rarely change
def _labels(named: tuple[tuple[int, str], ...], row_height: int, height: int) -> PIL.Image.Image:
    """The labels' picture, with a margin of one line above and below."""
    shown = [(row, _shortened(name)) for row, name in named]
    width = max(text_width(name) for _, name in shown) + 3 * _GAP
    labels = PIL.Image.new("RGB", (width, height + 2 * _LINE), "white")
    draw = ImageDraw.Draw(labels)
    for row, name in shown:
        middle = _LINE + row * row_height + row_height // 2
        draw.text((width - _GAP - 2, middle), name, "black", font(), anchor="rm")
        draw.line((width - _GAP + 1, middle, width, middle), "black")
    return labels


def _shortened(name: str) -> str:
    name = " ".join(name.split())
    return name if len(name) <= _LONGEST_NAME else "…" + name[1 - _LONGEST_NAME :]


def _scale(low: int, high: int, height: int) -> PIL.Image.Image:
    scale = PIL.Image.new("RGB", (_SCALE_WIDTH, height + 2 * _GAP), "white")
    bar = _coloured(np.linspace(1, 0, height))[:, None].repeat(_LINE, axis=1)
    scale.paste(PIL.Image.fromarray(bar), (0, _GAP))
    draw = ImageDraw.Draw(scale)
    for power in range(high, low - 1, -math.ceil((high - low) * (_LINE + _GAP) / height)):
        middle = _GAP + round((high - power) / (high - low) * (height - 1))
        draw.line((_LINE, middle, _LINE + 3, middle), "black")
        draw.text((_LINE + _GAP, middle), f"1e{power}", "black", font(), anchor="lm")
    return scale


def _draw_time_axis(draw: ImageDraw.ImageDraw, left: int, top: int, last: int) -> None:
    power = 10 ** max(math.floor(math.log10(max(last, 1) / 4)), 0)
    spacing = next(power * times for times in (1, 2, 5, 10) if last <= 5 * power * times)
    unit, letter = (10**6, "M") if spacing >= 10**6 else (1000, "k") if spacing >= 1000 else (1, "")
    for iteration in range(0, last + 1, spacing):
        at = left + round(iteration / max(last, 1) * (_WIDTH - 1))
        draw.line((at, top, at, top + 3), "black")
        text = f"{iteration // unit}{letter}" if iteration else "0"
        draw.text((at, top + _GAP + 2), text, "black", font(), anchor="mt")
