"""What a piece of other people's code asks of torch: functions, modules, and optimizer steps.

A recording holds the autograd graph and a few tensors, so let go of it once it has been read.
"""

import math
import sys
import threading
from collections.abc import Callable, Iterable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.nn.modules.module import register_module_forward_hook, register_module_forward_pre_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode

from ignite_tb_ext._compat.torch_compat import forget_hook, leave_mode, own_parameters
from ignite_tb_ext._torch.batches import to_device
from ignite_tb_ext._torch.hooks import is_observed
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext._torch.users_code import is_users_module, users_line

CLASS_LOSSES = frozenset({"cross_entropy", "nll_loss"})
BINARY_LOSSES = frozenset({"binary_cross_entropy", "binary_cross_entropy_with_logits"})
REGRESSION_LOSSES = frozenset({"mse_loss", "l1_loss", "smooth_l1_loss", "huber_loss"})
LOSSES = CLASS_LOSSES | BINARY_LOSSES | REGRESSION_LOSSES | {"kl_div", "ctc_loss"}
DROPOUTS = frozenset({"dropout", "dropout1d", "dropout2d", "dropout3d", "alpha_dropout"})

_ALWAYS = LOSSES | DROPOUTS | {"backward", "grad"}
_HELPERS = ("clip_grad", "grad_scaler")  # torch's files whose work is not one call
_FUSED = (nn.MultiheadAttention, nn.TransformerEncoderLayer, nn.TransformerEncoder)
_MOST_CALLS = 20_000  # beyond which only `_ALWAYS` are noted: a step may play a whole episode
# By call, the most values of an argument that are kept. In arithmetic, only a constant's are.
_KEPT = dict.fromkeys((*LOSSES, "backward"), math.inf)
_KEPT |= dict.fromkeys(("add", "add_", "__radd__", "mul", "__rmul__"), 4096)


class Seen(NamedTuple):
    """A tensor as a call met it. Only a loss's, and small constants, have their `values`.

    Attributes:
        node: Its `grad_fn`.
        values: The tensor, detached, or None.
    """

    shape: tuple[int, ...]
    dtype: torch.dtype
    requires_grad: bool
    node: Any
    values: Any


@dataclass(eq=False, slots=True)
class Call:
    """One call of a torch function, of a module (named `"forward"`), or of an optimizer (`"step"`).

    Attributes:
        args: With a `Seen` for each tensor.
        module: The innermost one that was running, or the one that was called.
        line: The user's `file:line`, if their code is on the stack.
        origin: The module of Python's that made the call, such as `torch.distributions.normal`.
        before: Of a backward pass and of a step, what `measure` returned just before. Of the
            user's sum of a batch and a tensor that is broadcast, their standard deviations.
        after: Of a backward pass, what it returned just after. Of a loss, its result's gradients.
    """

    name: str
    args: tuple[Any, ...]
    kwargs: Mapping[str, Any]
    module: nn.Module | None
    line: str | None
    origin: str = ""
    result: Any = None
    before: Any = None
    after: Any = None

    @property
    def is_users(self) -> bool:
        """Whether the user's own code made it, and not a package that they called."""
        return is_users_module(self.origin)

    def argument(self, index: int, name: str, default: Any = None) -> Any:
        """An argument, whether it was passed by position or by name."""
        return self.args[index] if index < len(self.args) else self.kwargs.get(name, default)

    def as_function(self) -> partial[Tensor]:
        """A loss call's function with its options, which then takes tensors on the CPU."""
        options = {key: getattr(value, "values", value) for key, value in self.kwargs.items()}
        return partial(getattr(F, self.name), **to_device(options, "cpu"))


@dataclass(eq=False)
class Forward:
    """A whole model's forward pass, with the very tensors, so that it can be made again.

    Attributes:
        calls: Those that it made.
        first_input: What its first layer with weights was given.
        count: How often the model was called in all.
    """

    model: nn.Module
    training: bool
    with_grad: bool
    autocast: tuple[str, torch.dtype] | None
    line: str | None
    args: tuple[Any, ...] = ()
    kwargs: dict[str, Any] = field(default_factory=dict)
    output: Any = None
    calls: list[Call] = field(default_factory=list)
    first_input: tuple[nn.Module, Tensor] | None = None
    count: int = 1


class Recording(TorchFunctionMode):
    """Notes this thread's calls from `start` to `stop`. It changes none, and never raises.

    Args:
        models: Of each, one `Forward` is kept: the first, or the first with gradients on.
        measure: Is called before and after each backward pass, and before each optimizer step.

    Attributes:
        error: What ended the recording early, if anything did.
    """

    def __init__(
        self, models: Iterable[nn.Module], measure: Callable[[], Any] = lambda: None
    ) -> None:
        super().__init__()
        self.calls: list[Call] = []
        self.forwards: dict[nn.Module, Forward] = {}
        self.error: Exception | None = None
        self._models, self._measure = set(models), measure
        self._running: list[Call] = []
        self._open: dict[nn.Module, tuple[Forward, int]] = {}
        self._paused_by: nn.Module | None = None
        self._is_busy = False
        self._thread = threading.get_ident()
        self._undo = ExitStack()

    def start(self) -> "Recording":
        for handle in (
            register_module_forward_pre_hook(self._guarded(self._enter)),
            register_module_forward_hook(self._leave, with_kwargs=True, always_call=True),
            register_optimizer_step_pre_hook(self._guarded(self._before_step)),
        ):
            self._undo.callback(forget_hook, handle)
        self._push()
        self._undo.callback(leave_mode, self)
        return self

    def stop(self) -> None:
        self._undo.close()
        self._thread = 0  # in case another mode has kept this one on the stack

    def forget(self) -> None:
        """Let go of all that has been noted, and go on."""
        self.calls, self.forwards, self._running, self._open = [], {}, [], {}
        self.error = None

    def named(self, *names: str) -> list[Call]:
        return [call for call in self.calls if call.name in names]

    def note_root(self, loss: Tensor) -> None:
        """Record a backward pass from this loss, in a step that was only replayed."""
        self.calls.append(Call("backward", (_seen(loss, math.inf),), {}, None, None))

    def __torch_function__(
        self, function: Any, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        name, kwargs = getattr(function, "__name__", "__get__"), kwargs or {}
        if name == "__get__" or not self._is_listening:
            return function(*args, **kwargs)
        frame = sys._getframe(1)  # noqa: SLF001
        if name not in _ALWAYS and frame.f_globals.get("__name__", "").startswith("ignite_tb_ext"):
            return function(*args, **kwargs)
        call = self._attempt(self._note, name, args, kwargs, frame)
        self._is_busy = True  # activation checkpointing calls modules during a backward pass
        try:
            result = function(*args, **kwargs)
        finally:
            self._is_busy = False
        if call is not None:
            self._attempt(self._note_result, call, result)
        return result

    @property
    def _is_listening(self) -> bool:
        is_free = is_observed() and not self._is_busy and self.error is None
        return is_free and threading.get_ident() == self._thread

    def _guarded(self, hook: Callable[..., None]) -> Callable[..., None]:
        def guarded(*arguments: Any) -> None:
            if not torch.compiler.is_compiling() and self._is_listening:
                self._attempt(hook, *arguments)

        return guarded

    def _attempt(self, action: Callable[..., Any], *arguments: Any) -> Any:
        self._is_busy = True
        try:
            return action(*arguments)
        except Exception as error:
            self.error = error
            return None
        finally:
            self._is_busy = False

    def _note(self, name: str, args: Any, kwargs: Any, frame: FrameType) -> Call | None:
        origin = frame.f_globals.get("__name__", "")
        is_wanted = torch.is_grad_enabled() and len(self.calls) < _MOST_CALLS
        if not (is_wanted or name in _ALWAYS or origin.endswith(_HELPERS)):
            return None
        keep = _KEPT.get(name, 0)
        call = Call(
            name,
            tuple([_seen(value, keep) for value in args]),
            {key: _seen(value, keep) for key, value in kwargs.items()},
            self._running[-1].module if self._running else None,
            users_line(frame),
            origin,
        )
        if name == "backward":
            call.before = self._measure()
        elif name in ("add", "add_") and call.is_users:
            call.before = _parts_of_sum(args)
        self.calls.append(call)
        return call

    def _note_result(self, call: Call, result: Any) -> None:
        call.result = _seen(result)
        if call.name in LOSSES:  # the script may go on to change it in place
            call.result = call.result._replace(values=result.detach().clone())
        if call.name == "backward":
            call.after = self._measure()
        elif call.name in LOSSES and result.requires_grad:
            call.after = []
            result.register_hook(call.after.append)

    def _enter(self, module: nn.Module, args: tuple[Any, ...]) -> None:
        line = users_line(sys._getframe(3))  # noqa: SLF001
        keep = 0 if self._running or module in self._models else math.inf  # it may be the loss
        call = Call("forward", tuple([_seen(value, keep) for value in args]), {}, module, line)
        if module in self._models:
            self._open_forward(module, line)
        for forward, _ in self._open.values():
            is_first = forward.first_input is None and bool(args) and isinstance(args[0], Tensor)
            if is_first and own_parameters(module) and next(module.children(), None) is None:
                forward.first_input = module, args[0].detach()
        if len(self.calls) < _MOST_CALLS:
            self.calls.append(call)
        self._running.append(call)
        # Under any mode these leave their fused kernels, and round differently.
        if isinstance(module, _FUSED) and not module.training and leave_mode(self):
            self._paused_by = module

    def _open_forward(self, model: nn.Module, line: str | None) -> None:
        earlier, with_grad = self.forwards.get(model), torch.is_grad_enabled()
        if earlier is not None:
            earlier.count += 1
        if model in self._open or (earlier is not None and earlier.with_grad >= with_grad):
            return
        kind = compute_device(model).type
        is_cast = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
        autocast = (kind, torch.get_autocast_dtype(kind)) if is_cast else None
        forward = Forward(model, model.training, with_grad, autocast, line)
        forward.count = 1 if earlier is None else earlier.count
        self._open[model] = forward, len(self.calls)

    def _leave(self, module: nn.Module, args: Any, kwargs: Any, output: Any = None) -> None:
        """Record the end of a module's call. After an exception, torch leaves out `kwargs`."""
        if torch.compiler.is_compiling() or threading.get_ident() != self._thread:
            return
        if self._paused_by is module:
            self._paused_by = None
            self._push()
        if self._is_listening and self._running and self._running[-1].module is module:
            self._running.pop().result = self._attempt(_seen, output)
            if module in self._open and output is not None:
                forward, start = self._open.pop(module)
                forward.args, forward.kwargs, forward.output = args, kwargs, output
                forward.calls, self.forwards[module] = self.calls[start:], forward

    def _before_step(self, optimizer: Optimizer, args: Any, kwargs: Any) -> None:
        closure = kwargs.get("closure", args[1] if len(args) > 1 else None)
        line = users_line(sys._getframe(3))  # noqa: SLF001
        unscales = getattr(optimizer, "grad_scale", None) is not None
        options = {"closure": closure is not None, "unscales": unscales}
        self.calls.append(Call("step", (optimizer,), options, None, line, before=self._measure()))

    def _push(self) -> None:
        self.__enter__()  # type: ignore[no-untyped-call]


def seen_in(value: Any) -> list[Seen]:
    """The tensors in a call's arguments or result."""
    found = leaves(value, lambda part: isinstance(part, Seen))
    return [leaf for _, leaf in found if isinstance(leaf, Seen)]


def _parts_of_sum(args: Any) -> list[Tensor] | None:
    """The sizes of a batch's own part, and of one that is added to all its samples alike."""
    are_plain = all(type(x) in (Tensor, nn.Parameter) and x.is_floating_point() for x in args)
    if not are_plain or len(args) != 2:
        return None
    shared, own = sorted((x.detach() for x in args), key=Tensor.numel)
    is_broadcast = 1 < shared.numel() < own.numel() and shared.ndim > 1
    return [own.float().std(), shared.float().std()] if is_broadcast else None


def _seen(value: Any, keep: float = 0) -> Any:
    if type(value) in (tuple, list):
        return tuple([_seen(item) for item in value[:8]])
    if not isinstance(value, Tensor):
        return value
    if value.is_nested:
        return None
    is_kept = keep == math.inf or (keep and not value.requires_grad and value.numel() <= keep)
    values = value.detach() if is_kept else None
    return Seen(tuple(value.shape), value.dtype, value.requires_grad, value.grad_fn, values)
