"""How two runs differ."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from itertools import zip_longest
from typing import Any

import numpy as np

from ignite_tb_ext._checks import StrPath, positive_number
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext.sinks.memory import MemorySink
from ignite_tb_ext.sinks.sweep import differing_settings
from ignite_tb_ext.sinks.tensorboard.reading import read_run

_MOST_LINES = 30


@dataclass(frozen=True, repr=False)
class Comparison:
    """What `compare_runs` has found. As text, it is the report.

    Attributes:
        settings: The entries of the configs that differ, by dotted name, with both values.
        first_difference: The first step at which a curve differs. None if none does.
        tag: That curve's. Of several, a loss comes first.
        values: Both runs' values there.
        points: How many points the runs both have. Timings are left out.
        last_steps: Where each run ends.
        unshared_tags: Those that only the first run has, and those that only the second has.
        has_configs: Whether both have logged a config.
    """

    settings: dict[str, tuple[Any, Any]]
    first_difference: int | None
    tag: str | None
    values: tuple[float, float] | None
    points: int
    last_steps: tuple[int, int]
    unshared_tags: tuple[list[str], list[str]]
    has_configs: bool

    def __repr__(self) -> str:
        lines = [f"  {name}: {_side_by_side(a, b)}" for name, (a, b) in self.settings.items()]
        if len(lines) > _MOST_LINES:
            lines[_MOST_LINES:] = [f"  and {len(lines) - _MOST_LINES} more, which are in .settings"]
        same = "The recorded settings are the same."
        none = "The settings cannot be compared: a run has logged no config."
        lines.insert(0, "Settings that differ:" if lines else same if self.has_configs else none)
        if self.values is not None:
            a, b = self.values
            lines.append(
                f"The curves part at step {self.first_difference}, in {self.tag}: {a:.9g} | {b:.9g}"
            )
        elif self.points:
            lines.append(f"The curves are the same, at all {self.points:,} points that both have.")
        else:
            lines.append("The curves cannot be compared: the runs have no tag at the same step.")
        if len(set(self.last_steps)) > 1:
            lines.append("The runs end at the steps {} | {}.".format(*self.last_steps))
        for which, tags in zip(("first", "second"), self.unshared_tags, strict=True):
            more = f" and {len(tags) - 3} more" * (len(tags) > 3)
            lines += [f"Only the {which} has {', '.join(tags[:3])}{more}."] * bool(tags)
        return "\n".join(lines)


def compare_runs(
    a: StrPath | MemorySink,
    b: StrPath | MemorySink,
    *,
    tolerance: float = 0.0,
    verbose: bool = True,
    storage_options: Mapping[str, Any] | None = None,
) -> Comparison:
    """Say which settings of two runs differ, and the first step and tag at which their curves part.

    Args:
        a: A run's folder or URL, as for `read_run`, or a `MemorySink`.
        b: Another.
        tolerance: The relative difference up to which two values count as the same. They are
            compared in float32, which is what event files hold.
        verbose: Whether to print the report.
        storage_options: For fsspec, such as `{"endpoint_url": ...}`.

    Examples:
        >>> a, b = MemorySink(), MemorySink()
        >>> for step in (1, 2, 3):
        ...     a.scalar("train/loss", 1 / step, step)
        ...     b.scalar("train/loss", 1 / min(step, 2), step)
        >>> compare_runs(a, b, verbose=False).first_difference
        3
    """
    positive_number("tolerance", tolerance, or_zero=True)
    runs = [_one_run(run, storage_options) for run in (a, b)]
    ours, theirs = (
        {tag: dict(points) for tag, points in run.scalars.items() if not _is_timing(tag)}
        for run in runs
    )
    shared = [(step, tag) for tag in ours for step in ours[tag] if step in theirs.get(tag, ())]
    parted = (at for at in shared if _differ(ours[at[1]][at[0]], theirs[at[1]][at[0]], tolerance))
    first = min(parted, key=lambda at: (at[0], "loss" not in at[1], at[1]), default=None)
    step, tag = first or (None, None)
    has_configs = all(run.configs for run in runs)
    settings = differing_settings(runs) if has_configs else {}
    ends = [
        max((s for points in run.values() for s in points), default=0) for run in (ours, theirs)
    ]
    comparison = Comparison(
        {name: (values[0], values[1]) for name, values in settings.items()},
        step,
        tag,
        None if first is None else (ours[first[1]][first[0]], theirs[first[1]][first[0]]),
        len(shared),
        (ends[0], ends[1]),
        (sorted(ours.keys() - theirs.keys()), sorted(theirs.keys() - ours.keys())),
        has_configs,
    )
    if verbose and rank() == 0:
        print(comparison)
    return comparison


def _one_run(given: StrPath | MemorySink, storage_options: Mapping[str, Any] | None) -> MemorySink:
    run = (
        given if isinstance(given, MemorySink) else read_run(given, storage_options=storage_options)
    )
    if not isinstance(run, MemorySink):
        raise ValueError(f"That folder holds several runs. Pass one of them, such as {min(run)!r}.")
    return run


def _is_timing(tag: str) -> bool:
    return "throughput/" in tag and not tag.endswith("tokens_seen")


def _differ(one: float, other: float, tolerance: float) -> bool:
    with np.errstate(over="ignore"):
        one, other = float(np.float32(one)), float(np.float32(other))
    are_nan = math.isnan(one) and math.isnan(other)
    return not (are_nan or math.isclose(one, other, rel_tol=tolerance))


def _side_by_side(*values: Any) -> str:
    """Long ones are cut to the place where they part."""
    texts = list(map(repr, values))
    parting = next((at for at, (a, b) in enumerate(zip_longest(*texts)) if a != b), 0)
    start = max(parting - 30, 0) if max(map(len, texts)) > 60 else 0
    return " | ".join(
        "..." * (start > 0) + text[start : start + 60] + "..." * (len(text) > start + 60)
        for text in texts
    )
