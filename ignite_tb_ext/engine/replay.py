"""Computing a pass's loss again, on another batch, with no events and no backward pass."""

import inspect
import io
import os
import signal
import threading
from collections.abc import Collection, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from dataclasses import dataclass, replace
from queue import Empty
from types import ModuleType
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import DataLoader, Dataset

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._torch.devices import at_least_fp32
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.methods import Replaced, do_nothing, on_this_thread
from ignite_tb_ext._torch.modules import called_modules, unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.outputs import total_of
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.engine.isolation.iterators import iterators_of
from ignite_tb_ext.engine.isolation.scratch import copy_containers
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.state.walk import Scope, refill, walk

_WRITING = ("add_", "log", "write", "put", "update", "set_postfix", "set_description")
_SINKS = ("scalar", "histogram", "image", "text", "table", "file")
_TRACKERS = {"wandb": ("log",), "mlflow": ("log_metric", "log_metrics")}


class Reached(BaseException):
    """Ends the step function at the loss that was asked for. No `except Exception` stops it."""


@dataclass(eq=False)
class Replay:
    """Stands in for an engine's steppers while its own step function runs again.

    Attributes:
        template: The real pass.
        earlier: How many passes of the same network the step function makes before it.
        context: For the pass's forward pass.
    """

    template: Step
    earlier: int
    context: AbstractContextManager[Any]
    step: Step | None = None
    loss: Any = None

    @contextmanager
    def forward(self, network: Network, inputs: Any, target: Any) -> Iterator[Step]:
        is_wanted = network.name == self.template.name and not self.earlier
        like = self.template if is_wanted else network.latest_step or Step(network, 0)
        step = fresh_copy(like, inputs, target)
        self.step = step if is_wanted else self.step
        with step.autocast(), self.context if is_wanted else ExitStack():
            yield step

    def backward(self, network: Network, loss: Any) -> Tensor:
        if network.name == self.template.name:
            if not self.earlier:
                self.loss = loss
                raise Reached
            self.earlier -= 1
        total: Tensor = total_of(loss[0] if isinstance(loss, tuple) else loss)
        return total.detach()

    def run(self, engine: Engine, batch: Any) -> tuple[Step, Any]:
        """The pass's `Step` and loss. The caller undoes what else the step function does."""
        with silenced(engine, batch), ExitStack() as stack:
            for network in networks(engine):
                network.replay = self
                stack.callback(setattr, network, "replay", None)
            try:
                step_function(engine)(engine, batch)
            except Reached:
                assert self.step is not None
                return self.step, self.loss
        raise LookupError(f"The step function made no pass of {self.template.name!r}.")


@contextmanager
def on_copy_of_state(engine: Engine, batch: Any) -> Iterator[None]:
    """Inside, the step function has this batch, logs nothing, and works on a copy of `state`."""
    with ExitStack() as stack:
        stack.callback(refill, vars(engine.state), dict(vars(engine.state)))
        copy_containers(engine.state)
        engine.state.batch = batch
        stack.enter_context(without_logging(engine, if_sure=False))
        yield


@contextmanager
def silenced(engine: Engine, batch: Any) -> Iterator[None]:
    """As `on_copy_of_state`, and the step function can neither fire an event nor end the run.

    A few samples may have a loss that its guard against NaN does not bear.
    """
    with ExitStack() as stack:
        stack.enter_context(_deferring_signals())
        stack.enter_context(on_copy_of_state(engine, batch))
        for name in ("fire_event", "terminate", "terminate_epoch", "interrupt"):
            stack.enter_context(Replaced(engine, name, on_this_thread(do_nothing)))
        for queue in filter(_is_queue, used_by(step_function(engine))):
            stack.enter_context(Replaced(queue, "get", on_this_thread(_refuse_to_give)))
        try:
            yield
        except SystemExit as error:
            raise RuntimeError("the step function exits for these samples") from error


@contextmanager
def _deferring_signals() -> Iterator[None]:
    """A handler of the script's may end the run, which it could not inside. Ctrl-C still acts."""
    received: list[int] = []
    is_main = threading.current_thread() is threading.main_thread()
    try:
        with ExitStack() as stack:
            for number in signal.valid_signals() if is_main else ():
                if callable(own := signal.getsignal(number)) and not inspect.isbuiltin(own):
                    stack.callback(signal.signal, number, own)
                    signal.signal(number, lambda number, _: received.append(number))
            yield
    finally:
        for waiting in received:
            signal.raise_signal(waiting)


@contextmanager
def without_logging(engine: Engine, *, if_sure: bool) -> Iterator[None]:
    """Inside, the step function's loggers, files and progress bars are silent.

    With `if_sure`, what the step may need in order to go on is left alone: a queue, a pipe, a
    buffer, and an object of the user's own class.
    """
    with ExitStack() as stack:
        for outlet in {id(value): value for value in used_by(step_function(engine))}.values():
            for name in () if if_sure and _may_answer(outlet) else _writing_methods(outlet):
                stack.enter_context(Replaced(outlet, name))
        yield


def can_run_again(engine: Engine, taps: Collection[Any] = ()) -> bool:
    """An iterator would go on, but for the `taps`. An update by hand depends on the batch."""
    known = {id(optimizer) for network in networks(engine) for optimizer in network.optimizers}
    known |= set(map(id, taps))
    others = (
        x for x in (*used_by(step_function(engine)), *iterators_of(engine)) if id(x) not in known
    )
    if len(set(map(type, networks(engine)))) > 1:  # an adapter's update, beside a stepper
        return False
    return not any(issubclass(type(x), Iterator | Optimizer) and not _is_outlet(x) for x in others)


def checksums_of_inputs(model: nn.Module, samples: int | None, hooks: Hooks) -> list[float]:
    """Gets a sum over the samples for each tensor that the model is given, while `hooks` last."""
    sums: list[float] = []

    def add(module: nn.Module, *arguments: Any) -> None:
        for tensor in tensors_in(arguments):
            if tensor.shape[:1] == (samples,) and tensor.layout == torch.strided:
                sums.append(float(at_least_fp32(tensor.detach() * 1.0).abs().pow(1.5).nansum()))

    for inner in map(unwrap, called_modules(unwrap(model))):
        if not isinstance(inner, torch.jit.ScriptModule):
            hooks.add(inner.register_forward_pre_hook(add, with_kwargs=True))
    return sums


def used_by(function: Any) -> list[Any]:
    """What a function refers to, but not inside a module, an optimizer, the data or an outlet."""
    found = []

    def is_skipped(value: Any) -> bool:
        found.append(value)
        is_part = issubclass(type(value), Optimizer | nn.Module | DataLoader | Dataset)
        return is_part or _is_outlet(value)

    walk({Scope.STEP: [("function", function)]}, is_skipped)
    return found


def _is_outlet(value: Any) -> bool:
    """Whether a step only reports to it: a logger, a progress bar, a queue or a file."""
    cls = type(value)
    if issubclass(cls, io.IOBase):
        return bool(cls.__dictoffset__) and not value.closed and value.writable()
    is_reporter = any(hasattr(cls, name) for name in ("log", "write", "put_nowait"))
    is_foreign = is_reporter and not (is_users(cls) or issubclass(cls, Tensor | nn.Module))
    return bool(cls.__dictoffset__) and (is_foreign or hasattr(cls, "add_scalar"))


def _is_queue(value: Any) -> bool:
    return _is_outlet(value) and hasattr(type(value), "get_nowait")


def _refuse_to_give(_: Any, block: bool = True, timeout: float | None = None) -> None:
    raise (RuntimeError if block else Empty)(
        "the step function takes from a queue, which would lose that item"
    )


def _may_answer(value: Any) -> bool:
    if issubclass(cls := type(value), io.IOBase):
        return not isinstance(getattr(value, "name", None), str | os.PathLike)
    return cls is not ModuleType and (is_users(cls) or hasattr(cls, "put_nowait"))


def _writing_methods(value: Any) -> list[str]:
    cls = type(value)
    if issubclass(cls, ModuleType):
        return [name for name in _TRACKERS.get(value.__name__, ()) if name in vars(value)]
    is_sink = hasattr(cls, "scalar") and hasattr(cls, "rewind")  # whose `write` is its worker's
    starts = _SINKS if is_sink else _WRITING
    names = dir(cls) if is_sink or _is_outlet(value) else ()
    return [name for name in names if name.startswith(starts) and callable(getattr(cls, name))]


def fresh_copy(step: Step, inputs: Any, target: Any) -> Step:
    """A step with this one's settings, before its forward pass."""
    unset: dict[str, Any] = {"output": None, "loss": None, "finish_backward": None}
    return replace(
        step, inputs=inputs, target=target, penalties=[], loss_terms={}, given_weight=1, **unset
    )
