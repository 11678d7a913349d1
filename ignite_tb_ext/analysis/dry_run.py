"""Running a trainer or a model for a while, and discarding all that this changes."""

import copy
import sys
from collections.abc import Generator, Iterable, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager
from typing import Any

from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._compat.ignite_compat import fire_event
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._torch.modules import eval_mode
from ignite_tb_ext._torch.nested import bytes_in, map_tensors
from ignite_tb_ext.control.skip_non_finite import SkipNonFinite
from ignite_tb_ext.core import Handler, Run, RunEvents
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import listeners_of
from ignite_tb_ext.engine.isolation.hidden_state import reset_hidden_state
from ignite_tb_ext.engine.isolation.iterators import REPLAY_BYTES, borrowed_iterators
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.isolation.scratch import scratch_engine
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.ranks import require_call_on_all
from ignite_tb_ext.engine.replay import without_logging
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter


@contextmanager
def inference(model: nn.Module, data: Any = None, *, grad: bool = False) -> Iterator[None]:
    """Eval mode and a fresh hidden state, without side effects."""
    with preserve_state(model, data, evaluation=True), eval_mode(model, grad=grad):
        reset_hidden_state(model)
        yield


def prepare_step(trainer: Engine, caller: str) -> None:
    """Finish the set-up that waits for a run: a Monitor's adapter, or late master weights."""
    known = networks(trainer)
    require_call_on_all(caller, known)  # first, since a stepper's set-up makes collectives
    attachments(trainer).find_networks(trainer)
    for handler in Run(trainer).handlers(Handler):
        if handler.shapes_step or handler.names_network:
            handler.prepare_run(trainer)
    for network in networks(trainer):
        if isinstance(network, StepEventsAdapter) and network.is_updated_by_handler:
            raise ValueError(
                f"{caller} runs only the step function, and {network.name!r} is updated by a "
                "handler. Move the update into the step function, or leave this call out."
            )
    require_call_on_all(caller, [network for network in networks(trainer) if network not in known])


def dry_run(
    trainer: Engine,
    data: Iterable[Any],
    director: Handler,
    extra: Iterable[Any],
    also: Sequence[Any] = (),
) -> None:
    """Train on `data`, over and over, until `director` terminates the run. Then undo it all.

    Besides `director`, only the handlers that shape the step take part, and `also` these, which
    were added in Ignite's way. The `extra` objects are restored too, through their `state_dict`.
    """
    shapers = [handler for handler in Run(trainer).handlers(Handler) if handler.shapes_step]
    callbacks = [ours.callback for _, ours in listeners_of(trainer) if ours.place.owner in shapers]
    data = unshared_loader(data)
    with ExitStack() as stack:
        for stateful in extra:
            stack.callback(stateful.load_state_dict, copy.deepcopy(stateful.state_dict()))
        things = trainer, data, *shapers, *map(type, shapers), *callbacks, *also
        stack.enter_context(borrowed_iterators(trainer))
        stack.enter_context(preserve_state(*things, weights=True))
        stack.enter_context(without_logging(trainer, if_sure=True))
        stack.enter_context(scratch_engine(trainer, [*shapers, *also]))
        for handler in Run(trainer).handlers(SkipNonFinite):
            handler.patience = sys.maxsize  # here, diverging is the aim
        director.attach(trainer)
        batches = stack.enter_context(closing(_cycled(trainer, data)))
        try:
            Engine.run(trainer, batches, epoch_length=sys.maxsize)  # never cuts accumulation short
        except AttributeError as error:
            if error.obj is not trainer.state:
                raise
            raise AttributeError(
                f"The step function reads engine.state.{error.name}, and a dry run calls none of "
                f"your handlers that could set it. Set trainer.state.{error.name} before this call."
            ) from error


def _cycled(trainer: Engine, data: Iterable[Any]) -> Generator[Any, None, None]:
    while True:
        replay: list[Any] = []
        count = size = 0
        for batch in data:
            count += 1
            if isinstance(data, Iterator):
                size += bytes_in(batch)
                replay.append(batch)
                if size > REPLAY_BYTES:
                    replay.clear()
            # A step may write into its batch, which a list would keep.
            yield map_tensors(batch, Tensor.clone) if isinstance(data, list | tuple) else batch
        if not count:
            raise ValueError("data has no batches. Pass the training loader.")
        if isinstance(data, Iterator):
            if not replay:
                raise ValueError(
                    f"data ran out after {count} batches, and an iterator cannot start again. "
                    "Pass a DataLoader, or a list of batches."
                )
            data = replay
        fire_event(trainer, RunEvents.STATE_PRESERVED)  # a fresh hidden state for each pass
