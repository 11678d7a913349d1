"""A validation mean in which each batch counts for what it holds."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack, nullcontext
from functools import partial
from typing import Any

import ignite.distributed as idist
import torch
from ignite.engine import Engine
from ignite.exceptions import NotComputableError
from ignite.metrics import Metric
from torch import Tensor, nn

from ignite_tb_ext._checks import optional_function
from ignite_tb_ext._distributed.groups import ALONE, Group
from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._torch.devices import Weight, widest_float
from ignite_tb_ext._torch.loss_functions import call_with_graph, is_torchs, known_reduction
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import (
    describe_output,
    is_number,
    is_pair,
    is_summed,
    logits_in,
    loss_in,
    summands_of,
)
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.engine.evaluator import EvaluationStep
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.isolation.unmixed import unmixed
from ignite_tb_ext.engine.pairs import NO_COUNT, is_metric, is_total
from ignite_tb_ext.engine.weights.check import WeightCheck, is_check_due
from ignite_tb_ext.engine.weights.counts import SAMPLES, SUM, Weighting, checked_weight
from ignite_tb_ext.engine.weights.drift import Drift
from ignite_tb_ext.engine.weights.evidence import Evidence
from ignite_tb_ext.engine.weights.experiment import Subject
from ignite_tb_ext.engine.weights.reading import Reading
from ignite_tb_ext.engine.weights.separation import recording_scalars, values_by_count
from ignite_tb_ext.state.walk import refill

_COUNT = "count"  # the name of the second number of a pair
_MOST_GROUPS = 32


class WeightedMean(Metric):
    """An Ignite metric: the mean over all the data, however it is cut into batches and ranks.

    Ignite's `Loss` weighs each batch by `len(y)`. That is wrong for sequence-first batches, class
    weights and padding. Here each batch counts for the items that its value is a mean over, which
    is found and checked as in training. A sum is divided by all the items or samples. A value that
    is no mean, such as a batch Dice, is averaged by samples. A batch with nothing to count adds
    nothing, even if its mean is NaN.

    Args:
        fn: `(prediction, target) ->` a batch's mean, such as a loss; or `-> (total, count)`. Leave
            it out for a model that returns its loss, or for a model or a step function that returns
            `(total, count)`. A string names another item that the model returns, such as a metric.
        batch_dim: The target's dimension of samples: 1 if batches are sequence-first. Each batch
            then counts for its samples, whatever the loss.
        count: `(prediction, target) -> number of items that fn's value is a mean over`.
        output_transform: As for Ignite's metrics. As for its `Loss`, a dict after the prediction
            and the target holds keyword arguments for `fn`.
        device: Where to keep the sums. On the model's device, a batch waits for no read, unless
            its count is being checked.

    Notes:
        - `WeightedMean` divides a sum by the number of samples, and a summed cross-entropy of
          torch's by its targets. It compares values where training compares gradients, and keeps no
          activations.

    Examples:
        >>> squares = lambda prediction, target: (target.square().sum(), len(target))
        >>> evaluator = create_evaluator(model, {"loss": WeightedMean(loss_fn)})
        >>> WeightedMean(squares).attach(evaluator, "square")
        >>> evaluator.run(loader).metrics["square"]
        1.59375
    """

    _state_dict_all_req_keys = ("_total", "_count")

    def __init__(
        self,
        fn: Callable[[Any, Any], Any] | str | None = None,
        *,
        batch_dim: int = 0,
        count: Callable[[Any, Any], Weight] | None = None,
        output_transform: Callable[[Any], Any] | None = None,
        device: str | torch.device = "cpu",
    ) -> None:
        self._item = fn if isinstance(fn, str) else None
        fn = None if isinstance(fn, str) else fn
        optional_function("fn", fn, "torch.nn.CrossEntropyLoss()")
        optional_function("count", count, "lambda _, y: (y != PAD).sum()")
        self._fn, self._batch_dim, self._counter = fn, batch_dim, count
        self._reads_model = fn is None and output_transform is None
        self._is_checked = not (count or batch_dim or is_torchs(fn))
        self._weighting: Weighting | None = None
        self._evaluations, self._drift, self._has_metric = 0, Drift(), False
        self._others: dict[int, Tensor] = {}  # the total and the count of each further group
        self._engine: Engine | None = None  # during an iteration
        self._replayed: list[Reading] | None = None  # during an experiment
        super().__init__(output_transform or (lambda output: output), device, skip_unrolling=True)

    def reset(self) -> None:
        self._check: WeightCheck | None = None
        self._kept: list[Reading] = []  # while there is a check
        self._has_begun = False
        if not self._evaluations:  # a checkpoint's weighting may be that of another loss
            self._weighting = None
        self._clear()

    @property
    def needs_terms(self) -> bool:
        """Whether the next batch's terms may be weighed one by one."""
        is_due = self._check is not None if self._has_begun else is_check_due(self._evaluations)
        return self._is_checked and (is_due or bool(self._weighting and self._weighting.terms))

    def started(self, engine: Engine) -> None:
        super().started(engine)
        if self._reads_model and not self._item and (step := EvaluationStep.of(engine)):
            step.readers[id(self)] = self

    def iteration_completed(self, engine: Engine) -> None:
        outer, self._engine = self._engine, engine
        try:
            if self._reads_model and (step := EvaluationStep.of(engine)):
                self._take(self._read_model(vars(engine.state), step), [])
            else:
                super().iteration_completed(engine)
        finally:
            self._engine = outer

    @torch.no_grad()
    def update(self, output: Any) -> None:
        if self._fn is None:
            self._take(self._read(output[self._item] if self._item else output, None, None), [])
            return
        has_options = len(output) == 3 and isinstance(output[2], Mapping)
        arguments, options = (output[:2], output[2]) if has_options else (output, {})
        if is_torchs(self._fn):
            arguments = logits_in(arguments[0]), *arguments[1:]
        batch = tuple(arguments), dict(options)
        guard = partial(self._guard, partial(preserve_state, self._fn))
        self._take(self._call(batch), [Subject(batch, self._call, guard, has_model=False)])

    def compute(self) -> float:
        if idist.get_world_size() > 1:  # one rank's batches may show more than another's
            joint = Evidence()
            for evidence in Group.world().gathered(self._check and self._check.evidence):
                joint.add(evidence or Evidence())
            if self._check is not None:
                self._check.evidence = joint
                self._reweigh(self._check)
        sums = self._total.new_zeros(_MOST_GROUPS, 2)
        sums[0, 0], sums[0, 1] = self._total, self._count
        for at, other in self._others.items():
            sums[at] = other
        rows = torch.as_tensor(idist.all_reduce(sums)).tolist()
        if not any(count for _, count in rows):
            raise NotComputableError("WeightedMean has had nothing to count.")
        return float(sum(total / count for total, count in rows if count))

    def __repr__(self) -> str:
        return f"WeightedMean({getattr(self._fn, '__name__', self._fn or self._item or '')})"

    def _state_dict_per_rank(self) -> Any:
        """Sums that a trainer goes on with need the weighting that they were made under."""
        weighting = self._weighting and self._weighting.as_state()
        own = {"weighting": weighting, "others": dict(self._others), "has_begun": self._has_begun}
        return super()._state_dict_per_rank() | own

    def _load_state_dict_per_rank(self, state_dict: Mapping[str, Any]) -> None:
        super()._load_state_dict_per_rank(state_dict)
        weighting, others = state_dict.get("weighting"), state_dict.get("others", {})
        self._weighting = Weighting.from_state(weighting) if weighting else self._weighting
        self._others = {at: sums.to(self._device) for at, sums in others.items()}
        self._has_begun = state_dict.get("has_begun", True)

    def _call(self, batch: tuple[Any, ...]) -> Reading:
        (prediction, *others), options = batch
        assert self._fn is not None
        call = partial(self._fn, **options)
        # The options may hold `ignore_index` or the `reduction`.
        loss_fn = call if options and not isinstance(self._fn, nn.Module) else self._fn
        with recording_scalars() if self.needs_terms else nullcontext() as recorder:
            value = call_with_graph(call if options else self._fn, prediction, *others)
            reading = self._read(value, next(iter(others), None), prediction, loss_fn)
        if recorder is not None:
            recorder.fill(reading)
        return reading

    def _read_model(self, state: dict[str, Any], step: EvaluationStep) -> Reading:
        output = state["model_output"]
        if self._item is not None:
            if not (isinstance(output, Mapping) and self._item in output):
                raise TypeError(
                    f"{self!r} needs a dict with the item {self._item!r}, and the model returned "
                    f"{describe_output(output)}. Name one of its items."
                )
            return self._read(output[self._item], step.target, None)
        with torch.enable_grad():
            value = loss_in(output)
        # `create_evaluator` takes a tuple's first item as the prediction, and drops the count.
        for pair in (state["output"], output):
            # A loss beside the logits or the label of one sample is no such pair.
            if is_pair(pair) and not (value is not None and getattr(pair[1], "shape", None)):
                value = pair
        if value is None:
            raise TypeError(
                f"WeightedMean() needs the model's loss, or (total, count), and the model returned "
                f"{describe_output(output)}. Pass a loss as fn; or for a model that computes its "
                "own, pass_targets=True to create_evaluator. In eval mode, torchvision's "
                "detectors return boxes and no loss."
            )
        if is_summed(value) and len(value) > 1 and not summands_of(value):
            raise TypeError(
                f"The model returned {list(value)} with no graph, as a compiled one does, so terms "
                "cannot be told from metrics. Have it return their sum as 'loss' too."
            )
        reading = self._read(value, step.target, None)
        if step.recorder is not None:
            step.recorder.fill(reading)
        return reading

    def _read(self, value: Any, target: Any, prediction: Any, loss_fn: Any = None) -> Reading:
        state = {} if self._engine is None else vars(self._engine.state)
        inputs = None if loss_fn and batch_size((target, prediction)) else state.get("inputs")
        value = {"loss": value[0], _COUNT: value[1]} if (has_count := is_pair(value)) else value
        with torch.enable_grad():
            reading = Reading(value, target, prediction, inputs, loss_fn)
        reading.named = {_COUNT: checked_weight(value[_COUNT])} if has_count else {}
        is_models = self._reads_model and "model_output" in state
        if not is_number(reading.objective) or not (
            has_count or self._fn or self._item or is_models
        ):
            raise TypeError(
                "WeightedMean needs two numbers, (total, count), from the model or from fn; or "
                "from fn a single mean. Pass a loss as fn, or pick them out with output_transform=."
            )
        if (has_count and is_total(reading, value[_COUNT])) or known_reduction(loss_fn) == "sum":
            reading.weighting = Weighting(SUM)
        return reading

    def _take(self, reading: Reading, subjects: list[Subject]) -> None:
        if self._replayed is not None:
            self._replayed.append(reading)
            return
        if not self._has_begun:
            if not self._evaluations:
                self._has_metric = self._is_beside_metric(reading, subjects)
            # Of a model, two numbers may also be its loss and a metric.
            is_stated = _COUNT in reading.named and bool(subjects) and reading.weighting.main == SUM
            if self._is_checked and not is_stated and is_check_due(self._evaluations):
                self._check = WeightCheck(ALONE, self._weighting, self._drift, by_value=True)
            self._has_begun, self._evaluations = True, self._evaluations + 1
        if (known := self._weighting) and self._check is None and idist.get_world_size() == 1:
            self._weighting = self._drift.with_newcomers(reading, known)
            if subjects and self._weighting.terms and not known.terms:  # it needs the terms' values
                reading = subjects[0].run(subjects[0].batch)
        reading.objective = self._wide(reading.objective)
        if (check := self._check) is None:
            self._add(reading)
            return
        self._kept.append(reading)
        check.note_kept(reading.batch)
        self._add(reading)
        self._drift.note(reading, self._weighting)
        check.examine([*subjects, *self._model_subjects()], reading)
        self._reweigh(check)
        if check.is_full:
            self._check, self._kept = None, []

    def _model_subjects(self) -> list[Subject]:
        engine = self._engine
        step = None if engine is None else EvaluationStep.of(engine)
        if engine is None or step is None or Replicas(step.model).sharded:
            return []

        def run(batch: tuple[Any, ...]) -> Reading:
            state, found = vars(engine.state), []  # type: ignore[var-annotated]
            with ExitStack() as stack:
                stack.callback(refill, state, dict(state))
                stack.callback(refill, vars(step), dict(vars(step)))
                stack.callback(setattr, self, "_replayed", None)
                self._replayed, state["batch"] = found, batch[0]
                state["output"] = step(engine, batch[0])
                self.iteration_completed(engine)
            return found[0]  # type: ignore[no-any-return]

        guard = partial(self._guard, partial(unmixed, engine, self._fn))
        subject = Subject((engine.state.batch,), run, guard, True, step.autocast_dtype)
        return [subject._replace(parameters=[*step.model.parameters()]).spread()]

    def _guard(self, preserve: Callable[[], Any]) -> ExitStack:
        """Ranks differ in their batches, so each makes its experiments alone."""
        with ExitStack() as stack:
            stack.enter_context(preserve())
            stack.enter_context(refusing_collectives())
            return stack.pop_all()

    def _reweigh(self, check: WeightCheck) -> None:
        found = check.weighting()
        if check.has_failed and _COUNT not in self._kept[0].named:
            found = Weighting(SAMPLES)
        if found is not None and found != self._weighting:
            self._weighting = found
            self._clear()
            for reading in self._kept:
                self._add(reading)

    def _clear(self) -> None:
        wide = widest_float(torch.device(self._device))
        self._total = torch.zeros((), dtype=wide, device=self._device)
        self._count = torch.zeros_like(self._total)
        self._others = {}

    @torch.no_grad()
    def _add(self, reading: Reading) -> None:
        if self._weighting is not None:
            reading.adopt(self._weighting)
        reading.values = map_tensors(reading.values, self._wide)
        for at, (kind, value) in enumerate(values_by_count(reading, reading.objective).items()):
            count = self._stated_count(reading) if kind == SUM or not self._is_checked else None
            count = self._wide(reading.weight(kind) if count is None else checked_weight(count))
            total = torch.where(count > 0, value if kind == SUM else value * count, 0)
            count = count * self._wide(reading.is_counted(kind))
            if at:
                self._others[at] = self._others.get(at, 0) + torch.stack([total, count])
            else:
                self._total, self._count = self._total + total, self._count + count

    def _stated_count(self, reading: Reading) -> Any:
        weighting, (target, prediction, _) = reading.weighting, reading.batch
        if _COUNT in reading.named and weighting.main == weighting.values.get(_COUNT, SUM) == SUM:
            if self._has_metric:
                raise ValueError(f"The value of {self!r} {NO_COUNT}")
            return reading.named[_COUNT]
        if prediction is None and self._engine is not None:
            prediction = logits_in(vars(self._engine.state).get("model_output"))
        if self._counter is not None:
            return self._counter(prediction, target)
        for tensor in tensors_in((target, prediction)) if self._batch_dim else ():
            if tensor.ndim > self._batch_dim:
                return tensor.shape[self._batch_dim]
        if self._batch_dim:
            raise ValueError(f"The batch has no dimension {self._batch_dim}. Correct batch_dim.")
        return None

    def _wide(self, value: Any) -> Tensor:
        value = value.detach().to(self._device) if isinstance(value, Tensor) else value
        return torch.as_tensor(value, dtype=self._total.dtype, device=self._device).reshape(())

    def _is_beside_metric(self, reading: Reading, subjects: list[Subject]) -> bool:
        """A summed loss beside its hits has the form of `(total, count)`."""
        is_loss = self._is_checked and getattr(reading.objective, "grad_fn", None)
        if not (is_loss and _COUNT in reading.named):
            return False
        return is_metric(reading, reading.named[_COUNT], subjects or self._model_subjects())
