"""Every use of a private name of wandb. `tests/sinks/test_wandb.py` holds each to its word."""

import threading
from collections.abc import Callable, Mapping
from typing import Any

USERS_AXIS = "step"


def is_finished(run: Any) -> bool:
    return bool(getattr(run, "_is_finished", False))  # a disabled run has no such flag


def before_finish(run: Any, action: Callable[[], None]) -> None:
    """Have `run.finish()`, and the end of `with run:`, do `action` while logging still works."""
    from wandb.sdk.wandb_run import TeardownHook, TeardownStage

    run._teardown_hooks.append(TeardownHook(action, TeardownStage.EARLY))


def log_as_input(run: Any, artifact: Any) -> None:
    """What `run.use_artifact` does with a new artifact; but that refuses to work offline."""
    run._log_artifact(artifact, is_user_created=True, use_after_commit=True)


def keep_stepped_rows(run: Any) -> None:
    """Keep the rows of `run.log(data, step=…)` although a sink's rows move W&B's step on."""
    if not isinstance(run._log, _SteppedRows):
        run._log = _SteppedRows(run)


class _SteppedRows:
    """Stands in for one run's `_log`.

    W&B drops a row whose `step` is behind its count of rows. A sink's rows add to that count, so
    the user's own `step=`, and that of Ignite's W&B handlers, would soon be behind. Their step
    goes into the row instead, as the axis of their charts.
    """

    def __init__(self, run: Any) -> None:
        self._run = run
        self._log = run._log
        self._lock = threading.RLock()  # the worker logs too
        self._highest = 0
        self._charted: set[str] = set()

    def __call__(self, data: Any, step: int | None = None, commit: bool | None = None) -> None:
        with self._lock:
            if step is not None and step >= self._highest and isinstance(data, Mapping):
                self._highest = step
                data = {USERS_AXIS: step, **data}
                for key in data.keys() - self._charted:
                    self._chart(key)
                if step < self._run._local_step:
                    step, commit = None, True
            self._log(data=data, step=step, commit=commit)

    def _chart(self, key: Any) -> None:
        self._charted.add(key)
        if key == USERS_AXIS:
            self._run.define_metric(key, hidden=True)
        elif isinstance(key, str) and key and "*" not in key:
            self._run.define_metric(key, step_metric=USERS_AXIS)
