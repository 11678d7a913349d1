"""The learning rate range test."""

import math
import numbers
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine, Events
from torch import Tensor
from torch.optim.lr_scheduler import LRScheduler

from ignite_tb_ext._checks import checked_engine, optional_function, positive_int, positive_number
from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._torch.methods import Replaced
from ignite_tb_ext.analysis.dry_run import dry_run, prepare_step
from ignite_tb_ext.analysis.lr_curve import LRCurve
from ignite_tb_ext.core import Handler, Stage, StepEvents
from ignite_tb_ext.engine.loss_buffer import loss_name, losses_of
from ignite_tb_ext.engine.network import Network, require_networks
from ignite_tb_ext.engine.step import current_step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.unchanged.discovery import with_networks
from ignite_tb_ext.engine.weighed import WeighedNetwork
from ignite_tb_ext.functional.smoothing import ExponentialAverage
from ignite_tb_ext.state.walk import find

Rates = float | Sequence[float]

_DIVERGED = 4  # times the best smoothed loss
_MAX_RETRIES = 32  # overflows at one rate: enough to halve any loss scale down to 1
_MAX_STEPS = 1_000_000
_MAX_IDLE = 1000  # iterations without an update, after which none is expected any more


def lr_find(
    trainer: Engine,
    data: Iterable[Any],
    start_lr: Rates = 1e-7,
    end_lr: Rates = 10,
    steps: int = 100,
    stop_on_divergence: bool = True,
    *,
    only: str | None = None,
    output_transform: Callable[[Any], Any] | None = None,
    extra: Mapping[str, Any] | None = None,
    keep_ratios: bool = False,
) -> LRCurve:
    """Train briefly at an exponentially rising learning rate, and then undo it.

    The sweep runs the trainer's own step function, with the handlers that shape the step:
    gradient accumulation, mixed precision, clipping, and any other `Control`. No other handler
    fires. Afterwards, also after an exception or Ctrl-C, training goes bit for bit as it would have
    without the sweep. With several ranks, call it on all of them.

    Args:
        trainer: An engine with step events.
        data: Training batches. They are cycled if they run out.
        start_lr: The first rate; or a list, with one for each parameter group.
        end_lr: The last rate; likewise.
        steps: How many updates to make. One that overflows the loss scale is tried again.
        stop_on_divergence: Stop when the smoothed loss passes four times its best, or when the
            loss is not finite.
        only: Of several networks, the name of the one to sweep. The others train at their own
            rates meanwhile.
        output_transform: `state.output -> loss`. By default it is what has reached `backward`.
        extra: More objects with a `state_dict` that the step function changes, by name. Models,
            optimizers, scalers and schedulers that it refers to are found without this.
        keep_ratios: Keep the ratios that the groups' rates have now. `start_lr` and `end_lr` are
            then those of the fastest group, and `group_suggestions` has a rate for each.

    Notes:
        - Only the control handlers that shape the step take part, with `Mixup` and your own
          `Control`s. No observer, schedule, checkpoint or plain function fires, not even on
          `StepEvents`. Hooks on a module or an optimizer do run. The step function's loggers, open
          files and progress bars are silent, but not its `print`.
        - It restores weights, buffers, gradients, modes, hidden state, optimizer state, master
          weights, the loss scale, an open window, the RNG state and the engine's state. Meanwhile,
          a copy of the weights and the optimizer state is in CPU memory.
        - It also restores what your step function refers to through closures, globals, attributes,
          the engine and its state. Pass anything else in `extra`. What the step draws from an
          iterator is put back. One that draws random numbers, or gives over 256 MiB, is refused.
        - Every accumulation window is full, and `steps` may be up to a million. The loss is
          smoothed with a decay of 0.98. With several ranks it is the loss over all of them, and all
          get the same curve.

    Examples:
        >>> curve = lr_find(trainer, loader, steps=50)
        >>> optimizer.param_groups[0]["lr"] = curve.suggestion
        >>> figure = curve.plot()
    """
    checked_engine("trainer", trainer)
    if not isinstance(data, Iterable):
        raise TypeError(f"data must be a DataLoader or a list of batches, got {data!r}.")
    if not 2 <= positive_int("steps", steps) <= _MAX_STEPS:
        raise ValueError(
            f"A sweep needs a first and a last rate, and keeps every loss, so steps={steps} will "
            f"not do. Pass steps=2 or more, up to {_MAX_STEPS:,}; about 100 are usual."
        )
    optional_function("output_transform", output_transform, "lambda output: output['loss']")
    extra = {} if extra is None else extra
    if not isinstance(extra, Mapping) or not all(hasattr(v, "state_dict") for v in extra.values()):
        raise TypeError(f"extra must map names to objects with a state_dict, got {extra!r}.")

    with with_networks(trainer):
        prepare_step(trainer, "lr_find")
        network = _chosen(trainer, only)
        ranges = _ranges(network, start_lr, end_lr)
        if keep_ratios:
            ranges = _in_ratio(network, ranges)
        elif len(set(ranges)) == 1:  # timm's decay by layer, which `OneCycle` applies too
            scales = (group.get("lr_scale", 1) for group in network.groups)
            ranges = [(ranges[0][0] * scale, ranges[0][1] * scale) for scale in scales]
        sweep = _Sweep(network, ranges, steps, stop_on_divergence, output_transform)
        with ExitStack() as stack:
            for scheduler in find(step_function(trainer), kind=LRScheduler):  # it may end too soon
                if scheduler.optimizer in network.optimizers:
                    stack.enter_context(Replaced(scheduler, "step"))
            dry_run(trainer, data, sweep, extra.values())
    return sweep.curve


class _Sweep(Handler):
    """Sets the rates, and records one loss for each update."""

    def __init__(
        self,
        network: Network,
        ranges: list[tuple[float, float]],
        steps: int,
        stop_on_divergence: bool,
        output_transform: Callable[[Any], Any] | None,
    ) -> None:
        self.network = network
        self.ranges = ranges
        self.steps = steps
        self.stop_on_divergence = stop_on_divergence
        self.output_transform = output_transform
        self.curve = LRCurve(group_lrs=[], losses=[], raw_losses=[])
        self._from_output = output_transform is not None or not isinstance(network, Stepper)
        self.replicas = network.replicas
        self._average = ExponentialAverage()
        self._total = self._weight = 0.0  # of the batches that are accumulated for this update
        self._outcome: str | None = None  # of an update that waits for its loss
        self._retries = self._tried_at = 0
        self._done = False

    def register(self, engine: Engine) -> None:
        def is_swept(engine: Engine) -> bool:
            return not self._done and current_step(engine).name == self.network.name

        on_step = partial(self.listen, engine, stage=Stage.PREPARE, when=is_swept)
        self.listen(engine, Events.ITERATION_STARTED, self._set_rates, Stage.PREPARE)
        on_step(StepEvents.UPDATE_STARTED, self._set_rates)  # the step may have a scheduler in it
        if not self._from_output:
            on_step(StepEvents.BATCH_ACCUMULATED, self._add_batch)
        on_step(StepEvents.UPDATE_COMPLETED | StepEvents.UPDATE_SKIPPED, self._end_update)
        self.listen(engine, Events.ITERATION_COMPLETED, self._end_iteration, Stage.MEASURE)

    @property
    def _is_sum(self) -> bool:
        return isinstance(self.network, WeighedNetwork) and self.network.window.summed

    def _rates(self) -> list[float]:
        """Each group's rate for the first update that has not been recorded."""
        share = len(self.curve.losses) / (self.steps - 1)
        return [start ** (1 - share) * end**share for start, end in self.ranges]

    def _set_rates(self, engine: Engine) -> None:
        for group, rate in zip(self.network.groups, self._rates(), strict=True):
            present = group["lr"]  # not filled in place: groups may share one tensor
            group["lr"] = torch.full_like(present, rate) if isinstance(present, Tensor) else rate

    def _add_batch(self, engine: Engine) -> None:
        step = current_step(engine)
        assert step.loss is not None
        if step.opens_window:  # also when a batch is tried again
            self._total = self._weight = 0.0
        self._add(float(step.loss), 1.0 if self._is_sum else float(step.weight))

    def _add(self, loss: float, weight: float) -> None:
        self._total += loss * weight if weight else 0.0
        self._weight += weight

    def _end_update(self, engine: Engine) -> None:
        self._outcome = current_step(engine).skip_reason or "updated"
        if not self._from_output:
            self._record(engine)

    def _end_iteration(self, engine: Engine) -> None:
        if self._from_output:
            seen = {} if self.output_transform else losses_of(engine, with_others=False)
            if (loss := seen.get(loss_name(self.network.name))) is not None:
                self._add(float(loss[0]), 1.0 if self._is_sum else float(loss[1]))
            elif self.output_transform or self._outcome:
                self._add(self._loss_in(engine.state.output), 1.0)
            # A scaler that has not been found skips such an update silently.
            if self._outcome is not None or not math.isfinite(self.replicas.mean(self._total)):
                self._record(engine)
        window = self.network.window.size if isinstance(self.network, WeighedNetwork) else 0
        if engine.state.iteration - self._tried_at > _MAX_IDLE + window:
            raise RuntimeError(
                f"{self.network.name!r} made no update in {_MAX_IDLE} iterations. Check that the "
                "step function steps its optimizer, and that the batches have targets to count."
            )

    def _record(self, engine: Engine) -> None:
        # Over all ranks, so that all stop at the same update.
        total, weight = (float(self.replicas.mean(own)) for own in (self._total, self._weight))
        outcome = self._outcome
        self._total, self._weight, self._outcome = 0.0, 0.0, None
        if not weight or outcome == "incomplete":
            return
        self._tried_at = engine.state.iteration
        loss = total * self.replicas.count if self._is_sum else total / weight
        if outcome == "overflow" and math.isfinite(loss) and self._retries < _MAX_RETRIES:
            self._retries += 1
            return
        self._retries = 0
        self._average.add(loss)
        self.curve.group_lrs.append(self._rates())
        self.curve.raw_losses.append(loss)
        self.curve.losses.append(self._average.value if math.isfinite(loss) else loss)
        diverged = self.stop_on_divergence and _has_diverged(self.curve.losses)
        if diverged or len(self.curve.losses) == self.steps:
            self._done = True
            engine.terminate()

    def _loss_in(self, output: Any) -> float:
        if self.output_transform is not None:
            output = self.output_transform(output)
        elif isinstance(output, Mapping):
            output = output.get(f"{self.network.name}_loss", output.get("loss", output))
        if isinstance(output, Tensor) and output.numel() == 1:
            return float(output.detach())
        if isinstance(output, numbers.Real):
            return float(output)
        raise TypeError(
            f"lr_find needs the loss as one number, and got {type(output).__name__} from the "
            "step function. Pass output_transform=lambda output: ..., which picks the loss out."
        )


def _has_diverged(losses: list[float]) -> bool:
    if not math.isfinite(losses[-1]):
        return True
    best = min(losses)
    # Four times a negative loss is lower still. Such a loss may rise as far as a positive one.
    unit = best if best > 0 else max(-best, losses[0] - best)
    return unit > 0 and losses[-1] > best + (_DIVERGED - 1) * unit


def _chosen(trainer: Engine, only: str | None) -> Network:
    found = {network.name: network for network in require_networks(trainer, "lr_find")}
    if only is None and len(found) == 1:
        return next(iter(found.values()))
    if only not in found:
        raise ValueError(
            f"lr_find sweeps one network, and got only={only!r}. Pass only= with one of "
            f"{', '.join(map(repr, found))}."
        )
    return found[only]


def _ranges(network: Network, start_lr: Rates, end_lr: Rates) -> list[tuple[float, float]]:
    """The first and the last rate of each group."""
    count = len(network.groups)

    def per_group(name: str, given: Rates) -> list[float]:
        given = given.tolist() if isinstance(given, np.ndarray) else given
        values = list(given) if isinstance(given, list | tuple) else [given] * count
        if len(values) != count:
            raise ValueError(
                f"{name} has {len(values)} rates, but {network.name!r} has {count} parameter "
                "groups. Pass one rate, or one for each group."
            )
        return [positive_number(name, value) for value in values]

    ranges = list(zip(per_group("start_lr", start_lr), per_group("end_lr", end_lr), strict=True))
    if any(start >= end for start, end in ranges):
        raise ValueError(f"start_lr={start_lr} must be below end_lr={end_lr}. Raise end_lr.")
    return ranges


def _in_ratio(network: Network, ranges: list[tuple[float, float]]) -> list[tuple[float, float]]:
    # A scheduler's warm-up may have set all rates to zero.
    rates = [float(g.get("initial_lr", g["lr"])) * g.get("lr_scale", 1) for g in network.groups]
    if len(set(ranges)) > 1 or not max(rates) > 0:
        raise ValueError(
            f"keep_ratios scales the groups' own rates, {rates}, by one factor. Pass single "
            "numbers as start_lr and end_lr, and give the optimizer a rate above zero."
        )
    return [(ranges[0][0] * rate / max(rates), ranges[0][1] * rate / max(rates)) for rate in rates]
