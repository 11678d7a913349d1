"""Mixed precision training, in fp16 or bf16."""

import weakref
from collections.abc import Callable, Mapping
from dataclasses import asdict, dataclass, fields
from typing import Any, Literal

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric

from ignite_tb_ext._checks import positive_int, positive_number
from ignite_tb_ext.control.precision.holders import bypassed_hooks, refuse_other_holders
from ignite_tb_ext.control.precision.master_weights import MasterWeights
from ignite_tb_ext.control.skip_non_finite import SkipNonFinite
from ignite_tb_ext.control.support.skipping import SkippingControl
from ignite_tb_ext.core import Run, RunEvents, StepEvents
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.evaluator import EvaluationStep
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.stepper import Stepper

_PATIENCE = 10  # skips in a row, under a scale that has had no room to fall


@dataclass
class _Scale:
    value: float
    clean_updates: int = 0
    skips_in_a_row: int = 0


class MixedPrecision(SkippingControl):
    """Mixed precision (AMP): runs the forward pass in fp16 or bf16, and scales the fp16 loss.

    It is for the CPU and GPUs. The dynamic scale follows `torch.amp.GradScaler`, within a floor
    and a ceiling. Under gradient accumulation, an overflow in any micro-batch drops the whole
    update. A dropped update leaves the buffers as they were, and fires `UPDATE_SKIPPED`. Each
    network has its own scale.

    Attached to an evaluator from `create_evaluator`, it runs that under autocast, and gives the
    metrics fp32 predictions. One instance may serve a trainer and its evaluators.

    Args:
        dtype: `torch.float16`, or `torch.bfloat16`, which needs no scale.
        loss_scale: `"dynamic"`, or a number for a static scale.
        init_scale: Where the dynamic scale starts. It is halved on overflow.
        growth_interval: Clean updates in a row after which it is doubled.
        max_scale: Its ceiling.
        min_scale: Its floor, by default 1. An update that is skipped there raises, unless
            `SkipNonFinite` is attached, whose `patience` then decides.
        master_weights: In place of autocast alone, hold the model in `dtype` and give the
            optimizer fp32 copies. Normalisation layers, buffers and the layers that have both
            weights and buffers stay in fp32. The model still takes and returns fp32. `detach` makes
            it an fp32 model with the copies' values.
        flat_master: One flat copy for each parameter group, which makes the optimizer faster. A
            parameter that got no gradient then gets a gradient of zero.
        only: The name of the one network to act on.

    Notes:
        - If an update overflows with the loss scale at its floor, the run raises and suggests bf16.
          So does a run with a static scale after ten skips in a row, and one that ends without any
          update. With `SkipNonFinite`, its `patience` decides.
        - Parameters may be complex, fp16 or bf16. Norms and averages are then computed in at least
          fp32. You get a warning if a weight decay would round away, or if a loss scale is applied
          to fp16 weights.
        - With master weights: outside the trainer, the model's `forward` runs under autocast in
          eval mode. For a compiled model, or another method such as `forward_features`, attach this
          to the evaluator too, or open `torch.autocast` yourself.
        - With master weights: another trainer for the same model is refused until you call
          `detach`.
        - With master weights: the gradients are on `engine.state.step.parameters`, not on the
          model. A model that computes its own loss gets its targets unrounded.
        - With master weights: a copy or a pickle of the model is an ordinary fp32 model with the
          fp16 values. The model's own weights and `state_dict` are in fp16, so convert them before
          you `lerp_` them into such a copy.
        - With master weights: the masters take over changes that you make to the model's weights,
          at the cost of a pass over them in each update. The model follows an optimizer's own
          methods, such as a schedule-free `eval()`.
        - With master weights: DDP's `static_graph` is refused, and so is an optimizer that wraps
          another with groups of its own, such as `ZeroRedundancyOptimizer`. `flat_master=True` also
          refuses optimizers that look at shapes, such as Muon and Adafactor.
        - With master weights: a DDP communication hook is not used, and a post-accumulate-grad hook
          does not see the true gradient. Each gets a warning.

    Examples:
        >>> precision = MixedPrecision(init_scale=1024, growth_interval=4)
        >>> precision.attach(trainer)
        >>> _ = trainer.run(loader)
        >>> precision.scale
        2048.0
    """

    decides = "the precision"
    shareable = True

    def __init__(
        self,
        dtype: torch.dtype = torch.float16,
        *,
        loss_scale: Literal["dynamic"] | float = "dynamic",
        init_scale: float = 2**16,
        growth_interval: int = 1000,
        max_scale: float = 2**24,
        min_scale: float | None = None,
        master_weights: bool = False,
        flat_master: bool = False,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        if dtype not in (torch.float16, torch.bfloat16):
            raise ValueError(f"dtype must be torch.float16 or torch.bfloat16, got {dtype!r}.")
        if isinstance(loss_scale, str) and loss_scale != "dynamic":
            raise ValueError(f"loss_scale must be 'dynamic' or a number, got {loss_scale!r}.")
        static_scale = 1.0 if loss_scale == "dynamic" else positive_number("loss_scale", loss_scale)
        if dtype == torch.bfloat16 and static_scale != 1:
            raise ValueError("bf16 has the range of fp32, and uses no scale. Leave loss_scale out.")
        if flat_master and not master_weights:
            raise ValueError("flat_master is a form of master weights. Pass master_weights=True.")
        self.dtype = dtype
        self.loss_scale = loss_scale
        self.max_scale = positive_number("max_scale", max_scale)
        self.init_scale = min(positive_number("init_scale", init_scale), self.max_scale)
        self.growth_interval = positive_int("growth_interval", growth_interval)
        floor = min(1.0, self.init_scale) if min_scale is None else min_scale
        self.min_scale = positive_number("min_scale", floor)
        if self.min_scale > self.init_scale:
            raise ValueError(f"min_scale={floor} is above the first scale. Lower it.")
        self.master_weights = master_weights
        self.flat_master = flat_master
        self._dynamic = dtype == torch.float16 and loss_scale == "dynamic"
        self._first_scale = self.init_scale if self._dynamic else static_scale
        self._scales: dict[str, _Scale] = {}
        self._masters: dict[str, MasterWeights] = {}
        self._loaded_masters: dict[str, Any] = {}  # for networks that are not converted yet
        self._guarded: set[str] = set()  # the networks whose skips `SkipNonFinite` deals with
        self._trainer: Callable[[], Engine | None] = lambda: None

    @property
    def scale(self) -> float:
        """The current loss scale; of several networks', the smallest."""
        return min(self.scales.values(), default=self._first_scale)

    @property
    def scales(self) -> dict[str, float]:
        """The current loss scale of each network."""
        return {name: scale.value for name, scale in self._scales.items()}

    def register(self, engine: Engine) -> None:
        if evaluation := EvaluationStep.of(engine):
            evaluation.autocast_dtype = self.dtype
            return
        if self._trainer() not in (None, engine):
            raise ValueError(
                "This MixedPrecision is already attached to another engine that trains, and keeps "
                "its loss scale. Make a second MixedPrecision, or detach this one first."
            )
        self._trainer = weakref.ref(engine)
        self.prepare_run(engine)
        self.on_step(engine, StepEvents.STEP_STARTED, self._choose_precision)
        self.listen(engine, RunEvents.RETURNING, self._leave_autocast)
        if self.dtype == torch.float16:
            self.on_step(engine, StepEvents.UPDATE_COMPLETED, self._grow)
            self.on_step(engine, StepEvents.UPDATE_SKIPPED, self._back_off)
            self.listen(engine, Events.COMPLETED, self._require_an_update)

    def unregister(self, engine: Engine) -> None:
        if evaluation := EvaluationStep.of(engine):
            evaluation.autocast_dtype = None
        elif self._trainer() is engine:
            self._trainer = lambda: None
            while self._masters:
                self._masters.popitem()[1].remove()

    def check(self, engine: Engine) -> None:
        if EvaluationStep.of(engine) is None:
            if not self.networks(engine) and owners_of(engine, Metric):
                raise RuntimeError(
                    "MixedPrecision finds no optimizer in this engine. If it evaluates, build it "
                    "with create_evaluator(), or use torch.autocast in its step. If it trains, "
                    "attach StepEventsAdapter(model, optimizer)."
                )
            super().check(engine)
            guards = Run(engine).handlers(SkipNonFinite)
            self._guarded = {network.name for guard in guards for network in guard.networks(engine)}
        for network in self.networks(engine):
            if self.dtype == torch.float16 and (name := _fp16_weight_of(network)):
                self.warn_once(
                    "fp16",
                    f"{name} of {network.name!r} is in fp16, so its gradient underflows again when "
                    "it is unscaled, and small updates round away. Keep the weights that train in "
                    "fp32; for a model in fp16, then pass master_weights=True.",
                )
            if network.masters is not None and isinstance(network, Stepper):
                refuse_other_holders(network)
                for trouble in bypassed_hooks(network):
                    self.warn_once(trouble, f"With master_weights, {trouble}. Leave one out.")

    def prepare_run(self, engine: Engine) -> None:
        for network in self.networks(engine):
            self._scales.setdefault(network.name, _Scale(self._first_scale))
        for stepper in self.steppers(engine) if self.master_weights else ():
            if stepper.name not in self._masters:
                self._masters[stepper.name] = MasterWeights(stepper, self.dtype, self.flat_master)
        self._load_masters()

    def state_dict(self) -> dict[str, Any]:
        """The scales, any master weights, and the buffers from before any open window."""
        masters = {name: weights.state_dict() for name, weights in self._masters.items()}
        scales = {name: asdict(scale) for name, scale in self._scales.items()}
        return super().state_dict() | {"scales": scales, "masters": masters | self._loaded_masters}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        super().load_state_dict(state)
        for name, saved in state["scales"].items() if self._dynamic else ():
            self._scales[name] = _Scale(*(saved[field.name] for field in fields(_Scale)))
        if self.master_weights:
            self._loaded_masters = dict(state["masters"])
            self._load_masters()

    def _load_masters(self) -> None:
        for name in self._masters.keys() & self._loaded_masters.keys():
            self._masters[name].load_state_dict(self._loaded_masters.pop(name))

    def _leave_autocast(self, engine: Engine) -> None:
        for masters in self._masters.values():
            masters.leave_autocast()

    def _choose_precision(self, step: Step) -> None:
        step.autocast_dtype = self.dtype
        if self.dtype == torch.float16:
            step.loss_scale = self._scales[step.name].value
            step.can_lower_scale = self._dynamic and step.loss_scale > self.min_scale
            step.check_finite = True
            if step.name not in self._guarded:
                self._back_up(step)

    def _grow(self, step: Step) -> None:
        self._forget(step)
        scale = self._scales[step.name]
        scale.clean_updates, scale.skips_in_a_row = scale.clean_updates + 1, 0
        if self._dynamic and scale.clean_updates >= self.growth_interval:
            scale.value, scale.clean_updates = min(2 * scale.value, self.max_scale), 0

    def _back_off(self, step: Step) -> None:
        if step.name not in self._guarded:
            self._restore(step)
        if step.skip_reason in ("incomplete", "spike"):
            return
        scale = self._scales[step.name]
        scale.clean_updates, scale.skips_in_a_row = 0, scale.skips_in_a_row + 1
        if self._dynamic and scale.value > self.min_scale:
            scale.value = max(scale.value / 2, self.min_scale)
        elif step.name in self._guarded:
            return
        elif scale.value < self._first_scale or scale.skips_in_a_row >= _PATIENCE:
            where = "is at its floor of" if self._dynamic else "is not 'dynamic', but fixed at"
            self.give_up(step, _refusal(step, f"the loss scale {where} {scale.value:g}"))

    def _require_an_update(self, engine: Engine) -> None:
        """A short run may end before its scale has fallen to the floor."""
        for network in self.networks(engine):
            step = None if network.name in self._guarded else network.latest_step
            if step is not None and step.skip_reason == "non_finite" and not network.updates:
                raise RuntimeError(_refusal(step, "the run has made none"))


def _refusal(step: Step, state: str) -> str:
    return (
        f"An update of {step.name!r} contains NaN or Inf at iteration {step.iteration}, and "
        f"{state}. If values pass fp16's limit of 65,504, use bf16, with "
        "MixedPrecision(torch.bfloat16). Otherwise look for NaN in the data or the loss, or lower "
        "the learning rate."
    )


def _fp16_weight_of(network: Network) -> str | None:
    trained = ((name, p) for name, p in network.parameters.items() if p.requires_grad)
    return next((name for name, weight in trained if weight.dtype == torch.float16), None)
