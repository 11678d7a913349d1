"""What a run's sinks are told when an exception ends it."""

import traceback
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._compat.ignite_compat import enclosing_engines
from ignite_tb_ext._secrets import learn, redacted
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.sinks.sink import SinkGroup

_MOST_PARTS = 20  # of a batch


def log_crash(engine: Engine, sinks: SinkGroup) -> None:
    """Log the text `crash`, once in each sink, if the engine's run is failing.

    A handler that has a `crash_report()` adds it. No tensor is read: the device may be unusable.
    """
    failure = attachments(engine).failure
    trainer = Run(engine).trainer
    if failure is None or (
        trainer and trainer in enclosing_engines()
    ):  # that one will fail next, or go on
        return
    untold = [sink for sink in sinks.members if sink not in failure.told and not sink.closed]
    failure.told.extend(untold)
    if untold:
        SinkGroup(untold).text("crash", _describe(engine, failure.error), Run(engine).iteration)


def _describe(engine: Engine, error: BaseException) -> str:
    state = engine.state
    lines = [
        f"{type(error).__name__} ended the run at iteration {state.iteration}, in epoch "
        f"{state.epoch}.",
        f"The batch: {_shapes(state.batch)}.",
    ]
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    for frame in frames:  # the message may quote a secret that the failing code held
        held = {name: getattr(value, "__dict__", None) for name, value in frame.f_locals.items()}
        for names in (frame.f_locals, held, frame.f_globals):
            learn(names, depth=1)
    running = (frame.f_locals["self"] for frame in frames if frame.f_code is Engine.run.__code__)
    if (evaluator := next((other for other in running if other is not engine), None)) is not None:
        batch = _shapes(evaluator.state.batch)
        lines.append(
            f"It came from the evaluator, at its batch {evaluator.state.iteration}: {batch}."
        )
    lines += ["", "".join(traceback.format_exception(error)).rstrip()]
    for handler in Run(engine).handlers(Handler):
        report = handler.crash_report() if hasattr(handler, "crash_report") else ""
        lines += ["", report] * bool(report)
    return str(redacted("\n".join(lines)))


def _shapes(batch: Any) -> str:
    if batch is None:
        return "none, since it was yet to be fetched"
    parts = [
        "".join(f"[{key!r}]" for key in keys) + " " * bool(keys) + _shape(leaf)
        for keys, leaf in leaves(batch)
    ]
    more = [f"and {len(parts) - _MOST_PARTS} more"] * (len(parts) > _MOST_PARTS)
    return "; ".join(parts[:_MOST_PARTS] + more)


def _shape(value: Any) -> str:
    if isinstance(value, Tensor) and not value.is_nested:
        return f"{str(value.dtype).removeprefix('torch.')} {list(value.shape)} on {value.device}"
    return type(value).__name__ + (
        f" {list(value.shape)}" if type(value).__module__ == "numpy" else ""
    )
