"""A run of a trainer that nobody sees, and that leaves nothing behind."""

import copy
import logging
import sys
from collections import defaultdict
from collections.abc import Generator, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

from ignite.engine import Engine
from torch import nn

from ignite_tb_ext import _compat
from ignite_tb_ext.analysis.inference import private_loader
from ignite_tb_ext.analysis.rollback import rolled_back
from ignite_tb_ext.control.skip_non_finite import SkipNonFinite
from ignite_tb_ext.engine.attachments import attachments, handlers_of
from ignite_tb_ext.engine.batches import tensors_in
from ignite_tb_ext.engine.events import SideEvents
from ignite_tb_ext.engine.gradients import set_aside
from ignite_tb_ext.engine.guard import undisturbed
from ignite_tb_ext.engine.handler import Handler
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.order import entries_of, listener_in
from ignite_tb_ext.engine.references import held_by

_REPLAY_BYTES = 256 << 20  # how much of a one-shot iterator is kept, in case it proves short


def prepare(trainer: Engine) -> None:
    """Finish the set-up that waits for a run: a Monitor's adapter, or late master weights."""
    handlers = attachments(trainer).handlers
    for handler in list(handlers):
        if handler._brings_network and not networks(trainer):
            handler._prepare(trainer)
    for handler in list(handlers):
        if handler._shapes_step:
            handler._prepare(trainer)


def rehearse(trainer: Engine, data: Iterable[Any], director: Handler, extra: Iterable[Any]) -> None:
    """Train on `data`, over and over, until `director` terminates the run. Then undo it all.

    Besides `director`, only the handlers that shape the step take part.
    """
    shapers = [handler for handler in attachments(trainer).handlers if handler._shapes_step]
    found = [*held_by(_compat.step_function(trainer)), *held_by(vars(trainer.state), depth=1)]
    found += [each.model for each in networks(trainer)]
    models = [each for each in found if isinstance(each, nn.Module)]
    trained = [weight for each in networks(trainer) for weight in each.parameters.values()]
    if any(nn.parameter.is_lazy(each) for model in models for each in model.parameters()):
        raise RuntimeError(
            "The model has lazy layers, and initialising them cannot be undone. Call it on one "
            "batch first."
        )
    data = private_loader(data)

    with ExitStack() as stack:
        stack.enter_context(rolled_back([*shapers, *found], extra))
        stack.enter_context(undisturbed(models, [data, trainer.state.dataloader]))
        stack.enter_context(set_aside(trained))
        stack.enter_context(_as_new(trainer, shapers))
        for handler in handlers_of(trainer, SkipNonFinite):
            handler.patience = sys.maxsize  # here, diverging is the aim
        director.attach(trainer)
        batches = _cycled(trainer, data)
        stack.callback(batches.close)
        # One endless epoch, so that every window is full. Subclasses' `run` may take no data.
        Engine.run(trainer, batches, epoch_length=sys.maxsize)


@contextmanager
def _as_new(trainer: Engine, handlers: list[Handler]) -> Iterator[None]:
    """The trainer as if it had never run, and had only these handlers."""
    attached = attachments(trainer)
    heard: dict[Any, list[_compat.HandlerEntry]] = defaultdict(list)
    for event in _compat.handler_lists(trainer):
        for entry in entries_of(trainer, event):
            if _takes_part(entry, trainer, handlers):
                heard[event].append(entry)

    state = copy.copy(trainer.state)  # with the attributes that the step function may expect
    for name, value in vars(state).items():
        if type(value) in (dict, list):
            setattr(state, name, value.copy())
    state.max_epochs = state.max_iters = None
    silent = logging.Logger("rehearsal", logging.CRITICAL)

    before = [(vars(each), dict(vars(each))) for each in (trainer, attached)]
    try:
        vars(attached).update(handlers=list(handlers), by_kind={}, trainer=None, _before_return={})
        trainer.state, trainer.logger = state, silent
        _compat.set_run_aside(trainer, heard)
        yield
    finally:
        for attributes, values in before:
            attributes.clear()
            attributes.update(values)


def _takes_part(entry: _compat.HandlerEntry, trainer: Engine, handlers: list[Handler]) -> bool:
    listener = listener_in(entry)
    if listener is not None:
        return listener.owner is None or listener.owner in handlers
    # A subclass may run on handlers of its own, as Ignite's DeterministicEngine does.
    function = entry[0]
    return getattr(function, "__self__", None) is trainer and function.__name__.startswith("_")


def _cycled(trainer: Engine, data: Iterable[Any]) -> Generator[Any, None, None]:
    while True:
        replay: list[Any] = []
        count = size = 0
        for batch in data:
            count += 1
            if isinstance(data, Iterator):
                size += sum(tensor.numel() * tensor.element_size() for tensor in tensors_in(batch))
                replay.append(batch)
                if size > _REPLAY_BYTES:
                    replay.clear()
            yield batch
        if not count:
            raise ValueError("data has no batches. Pass the training loader.")
        if isinstance(data, Iterator):
            if not replay:
                raise ValueError(
                    f"data ran out after {count} batches, and an iterator cannot start again. "
                    "Pass a DataLoader, or a list of batches."
                )
            data = replay
        _compat.fire(trainer, SideEvents.SIDE_RUN_STARTED)  # a fresh hidden state for each pass
