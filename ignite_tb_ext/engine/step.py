"""The step record."""

import numbers
from collections.abc import Callable, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal, Protocol

import torch
from ignite.engine import Engine
from torch import Tensor, nn
from torch.optim import Optimizer

from ignite_tb_ext._compat.torch_compat import is_fresh
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.modules import compute_device
from ignite_tb_ext._torch.outputs import terms_of, total_of
from ignite_tb_ext.engine.weights.reading import Reading

SkipReason = Literal["overflow", "non_finite", "spike", "incomplete"]


class Trainable(Protocol):
    """What a `Step` shows of its `Network`."""

    name: str
    model: nn.Module
    optimizers: list[Optimizer]

    @property
    def parameters(self) -> dict[str, Tensor]: ...


@dataclass(eq=False, repr=False, slots=True)
class Step:
    """One network's pass over one micro-batch: `engine.state.step` during every step event.

    Handlers read it, and state what they want by setting its fields at `STEP_STARTED`. The
    stepper reads `window_size`, `loss_scale`, `can_lower_scale` and `check_finite` from a
    window's first step only.

    Attributes:
        iteration: The engine's iteration.
        opens_window: Whether this is the first batch of its window.
        inputs: What the model will be given; a tuple for several inputs. May be rewritten.
        target: What the loss will be given. May be rewritten.
        loss_fn: With `create_trainer`, the loss that will be applied. May be replaced.
        batch_weight: `(x, y) -> weight`, in place of the weight that would be found.
        output: All that the model returned.
        loss: Unscaled, and without penalties. It has its graph at `LOSS_COMPLETED` only. If a
            script makes several backward passes, it is the first one's then, and later their sum.
        loss_terms: By name, the terms and metrics of a dict, and named penalties; detached.
        penalties: Append scalars at `LOSS_COMPLETED`; they are weighted and scaled with the loss.
        window_size: Micro-batches per update, under gradient accumulation.
        autocast_dtype: Under mixed precision, the type to run the forward pass in.
        loss_scale: What the loss is multiplied by for the backward pass.
        can_lower_scale: Whether someone will answer an overflow with a lower scale.
        check_finite: Whether to drop a window whose gradients are not all finite.
        backward_factor: From `BATCH_ACCUMULATED` on, what the stepper multiplied this batch's loss
            by: its share of the window, times the loss scale.
        skip_reason: At `UPDATE_SKIPPED`: `"overflow"` (a lower loss scale may help),
            `"non_finite"` (it will not), `"spike"` (one of the `judges` has dropped it) or
            `"incomplete"` (a short window was discarded).
        given_weight: The `weight` as `Stepper.backward` got it: maybe not worked out yet.
        weighted: Whether the weight takes part in the arithmetic. Set it to have a lone batch
            with nothing to count add nothing too.
        also_checked: More tensors for `check_finite` to cover. Read from a window's last step.
        judges: With `check_finite`, functions `(loss, gradient norm) -> whether to drop the
            update`, which may be asked more than once. Read from a window's last step.
        on_refusal: Called before the error that says that an unchanged step cannot be controlled.
        finish_backward: Called after the loss's backward pass, for gradients that it does not
            reach.
        is_retry: Whether `Microbatches("auto")` begins its batch again with this step, after
            running out of memory. Let go of what you have kept of the failed attempt.
        recompute: With `create_trainer`, `(step, as_real) -> (loss, prediction)`, for checking the
            weight. Unless `as_real`, it runs the model plainly.
        regularizers: The functions that have added to `penalties`, and may be called again.
        closes_window: Whether this batch is known to be the last of a short window.
        passes: In a script's own step, which of the iteration's backward passes are this batch's.
        backward_options: What that script has given to `backward`.
        given_gradients: In place of a backward pass, adds gradients times the factor it is given.

    Notes:
        - For a plain mean, `step.weight` is the number of elements divided by that of the run's
          first sample. With images of one size, that is the batch size.
        - The library keeps `step`, `step_event_count`, `gan_losses`, `phase`, `phase_number` and
          `smoothed` on a trainer's `state`, and `inputs` and `model_output` on an evaluator's. Use
          other names for your own values.
    """

    _network: Trainable
    iteration: int
    opens_window: bool = True
    inputs: Any = None
    target: Any = None
    loss_fn: Callable[[Any, Any], Any] | None = None
    batch_weight: Callable[[Any, Any], Weight] | None = None
    output: Any = None
    loss: Tensor | None = None
    penalties: list[Tensor] = field(default_factory=list)
    window_size: int = 1
    autocast_dtype: torch.dtype | None = None
    loss_scale: float = 1.0
    can_lower_scale: bool = False
    check_finite: bool = False
    backward_factor: Weight = 1.0
    skip_reason: SkipReason | None = None
    given_weight: Weight | Reading = 1
    weighted: bool = False
    also_checked: Sequence[Tensor] = ()
    loss_terms: Mapping[str, Tensor] = field(default_factory=dict)
    finish_backward: Callable[[], None] | None = None
    is_retry: bool = False
    recompute: Callable[["Step", bool], tuple[Any, Any]] | None = None
    regularizers: Sequence[Callable[["Step"], None]] = ()
    judges: Sequence[Callable[[float, float], bool]] = ()
    on_refusal: Callable[[], None] | None = None
    closes_window: bool = False
    passes: list[int] = field(default_factory=list)
    backward_options: dict[str, Any] = field(default_factory=dict)
    given_gradients: Callable[[Weight], None] | None = None

    @property
    def name(self) -> str:
        """The network's name."""
        return self._network.name

    @property
    def model(self) -> nn.Module:
        return self._network.model

    @property
    def optimizers(self) -> list[Optimizer]:
        return self._network.optimizers

    @property
    def parameters(self) -> dict[str, Tensor]:
        """The tensors, by name, that the optimizers update. Their `.grad` is the gradient."""
        return self._network.parameters

    @property
    def weight(self) -> Weight:
        """How many items the loss is a mean over. Worked out only if somebody asks."""
        given = self.given_weight
        return given.value if isinstance(given, Reading) else given

    def autocast(self) -> AbstractContextManager[Any]:
        """The precision of this step's forward pass, for work that belongs to it."""
        if self.autocast_dtype is None:
            return nullcontext()
        return torch.autocast(compute_device(self.model).type, self.autocast_dtype)

    def add_term(self, name: str, value: Tensor | float) -> None:
        """Have a scalar charted as `train/loss_terms/<name>`. It is not added to the loss."""
        if isinstance(value, numbers.Real):
            value = torch.full((), float(value), device=compute_device(self.model))
        term = checked_scalar(f"The loss term {name!r}", value)
        term = term if term.is_floating_point() else term.float()
        self.loss_terms = {**self.loss_terms, name: kept_loss(term)}

    def set_loss(self, loss: Any) -> None:
        """Take a scalar, or a dict of terms and metrics."""
        if not isinstance(loss, Tensor):
            for name, term in terms_of(loss).items() if isinstance(loss, Mapping) else ():
                self.add_term(name, term)
            loss = total_of(loss)
        self.loss = checked_scalar("The loss", loss)

    def __repr__(self) -> str:
        return f"Step(name={self.name!r}, iteration={self.iteration})"


@dataclass(eq=False, slots=True)
class ForwardPass:
    """What `Stepper.forward` returns. On a tiny model, a generator would cost 1% of a step."""

    step: Step
    no_sync: AbstractContextManager[None] | None = None
    recorder: AbstractContextManager[Any] | None = None
    is_complete: bool = False
    _entered: ExitStack | None = None

    def __enter__(self) -> Step:
        if self.no_sync or self.recorder or self.step.autocast_dtype is not None:
            self._entered = ExitStack()
            self._entered.enter_context(self.step.autocast())
            self._entered.enter_context(self.no_sync or nullcontext())
            self._entered.enter_context(self.recorder or nullcontext())
        return self.step

    def __exit__(self, *exception: Any) -> None:
        if self._entered is not None:
            self._entered.close()
        self.is_complete = exception[0] is None


def current_step(engine: Engine) -> Step:
    """`engine.state.step`, with its type."""
    step: Step = engine.state.step  # type: ignore[attr-defined]
    return step


def checked_scalar(what: str, value: Any) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(
            f"{what} must be a scalar tensor, got {type(value).__name__}. Return the tensor "
            "itself, without .item()."
        )
    if value.numel() != 1:
        raise ValueError(
            f"{what} must be a scalar, got shape {list(value.shape)}. Reduce it with .mean(), or "
            "make the loss with reduction='mean'."
        )
    return value.reshape(()) if value.ndim else value


def kept_loss(loss: Tensor) -> Tensor:
    """A CUDA graph would overwrite it, and `mse_loss` keeps a whole batch's memory behind it.

    On several ranks, a script may add up its losses in place.
    """
    return loss.detach() if is_fresh(loss) and world_size() == 1 else whole(loss.detach()).clone()
