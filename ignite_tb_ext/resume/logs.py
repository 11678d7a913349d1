"""The sinks of a run, and taking them back to a checkpoint."""

import os
from collections.abc import Mapping
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.links import named_engine
from ignite_tb_ext.engine.evaluators import engines_of
from ignite_tb_ext.resume.format import keyed
from ignite_tb_ext.resume.search import all_handlers
from ignite_tb_ext.sinks.sink import Sink, SinkGroup
from ignite_tb_ext.sinks.tensorboard.sink import TensorBoardSink


def sinks_of(engine: Engine) -> SinkGroup:
    """The sinks that this run logs to. A shared evaluator may have another trainer's too."""
    found = [sink for handler in _with_sinks(engine) for sink in handler.sink.members]
    return SinkGroup(found, optional=True)


def log_positions(engine: Engine) -> dict[str, int]:
    """The run that each `TensorBoardSink` writes in its folder, by the folder's name."""
    return {name: sink.run_number for sink, name in _boards_of(engine).items()}


def return_logs_to(engine: Engine, positions: Mapping[str, int], *, rewind: bool) -> None:
    """Have the sinks go on from the trainer's iteration, in the runs that they wrote then."""

    def go_back(sink: Sink) -> None:
        if isinstance(sink, TensorBoardSink) and names[sink] in positions:
            sink.go_on_with(positions[names[sink]])
        (sink.rewind if rewind else sink.begin)(engine.state.iteration)

    names = _boards_of(engine)
    sinks_of(engine).call_each(go_back)


def _boards_of(engine: Engine) -> dict[TensorBoardSink, str]:
    """Each with its folder's name, which stays when a run is moved. Equal names are told apart."""
    boards = (sink for sink in sinks_of(engine).members if isinstance(sink, TensorBoardSink))
    names: dict[TensorBoardSink, str] = {}
    for sink in sorted(boards, key=lambda sink: str(sink.log_dir)):
        name = os.path.basename(sink.log_dir)
        names[sink] = f"{name}/{len(names)}" if name in names.values() else name
    return names


def loggers_of(engine: Engine) -> dict[str, Any]:
    """The handlers that log for this run, by key."""
    return keyed(h for h in _with_sinks(engine) if h.sink.members and not hasattr(h, "directory"))


def disable(engine: Engine, handlers: list[Any]) -> None:
    """Disable these handlers, and no others, for the trainer's run."""
    for member in engines_of(engine):
        attachments(member).disable(member, handlers)


def _with_sinks(engine: Engine) -> list[Any]:
    ours = (h for h in all_handlers(engine) if named_engine(h, "trainer") in (None, engine))
    return [handler for handler in ours if isinstance(getattr(handler, "sink", None), SinkGroup)]
