"""Giving charts their axis, without undoing what the user has said with `define_metric`."""

import copy
from collections.abc import Callable
from typing import Any

Publish = Callable[[Any], None]


class Charts:
    """One run's charts.

    W&B applies a pattern such as `valid/*` to a key when it meets the key in a row, and only if
    the key has no definition of its own, as an axis is. So a key gets its axis after its first
    row, and a pattern that comes later than that is applied here.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._axes: dict[str, str] = {}  # by key, those that were given here
        self._users_keys: set[str] = set()  # defined by name, or through a pattern
        self._users_axes: set[str] = set()  # the keys whose axis the user has chosen
        self._patterns: dict[str, list[tuple[Publish, Any]]] = {}
        self._hidden: set[str] = set()
        self._is_defining = False

    def hide(self, key: str) -> None:
        if key not in self._hidden:
            self._hidden.add(key)
            self._define(key, hidden=True)

    def give_axis(self, key: str, axis: str) -> None:
        """Call this once a row with `key` is committed."""
        if key not in self._axes:
            self._axes[key] = axis
            self._apply_patterns(key)
            self._restore_axis(key)

    def pass_definition(self, publish: Publish, definition: Any) -> None:
        """Publish the `MetricRecord` of a `define_metric`, and take note if it is the user's."""
        publish(definition)
        if self._is_defining:
            return
        if definition.glob_name:
            self._patterns.setdefault(definition.glob_name, []).append((publish, definition))
            for key in self._axes:
                self._apply_patterns(key)
        else:
            self._note(definition)

    def _apply_patterns(self, key: str) -> None:
        """Apply the user's patterns to a key.

        Of several that fit, W&B takes any one. The longest is the most likely to be meant.
        """
        fitting = [pattern for pattern in self._patterns if key.startswith(pattern[:-1])]
        if not fitting or key in self._users_keys:
            return
        for publish, definition in self._patterns[max(fitting, key=len)]:
            named = copy.deepcopy(definition)
            named.name, named.glob_name = key, ""
            publish(named)
            self._note(named)

    def _note(self, definition: Any) -> None:
        self._users_keys.add(definition.name)
        if definition.step_metric:
            self._users_axes.add(definition.name)
        self._restore_axis(definition.name)  # `overwrite=True` has taken it away

    def _restore_axis(self, key: str) -> None:
        if key in self._axes and key not in self._users_axes:
            self._define(key, step_metric=self._axes[key])

    def _define(self, key: str, **options: Any) -> None:
        self._is_defining = True
        try:
            self._run.define_metric(key, **options)
        finally:
            self._is_defining = False
