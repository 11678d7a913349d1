"""What the handlers that average weights have in common."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from itertools import islice
from typing import Any, ClassVar

import torch
from ignite.engine import Engine, Events
from torch import Tensor, nn

from ignite_tb_ext._compat.ignite_compat import is_running
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.devices import copies_of
from ignite_tb_ext._torch.dtensors import as_shard_of, local_part
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.modules import eval_mode, named_buffers, named_parameters
from ignite_tb_ext._torch.rng import seed_everything
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext.control.averaging.averaged_weights import STATISTICS, AveragedWeights
from ignite_tb_ext.control.averaging.batch_norm import (
    refit_batch_norm,
    set_buffers,
    use_batch_statistics,
    with_statistics,
)
from ignite_tb_ext.control.averaging.folding import unfolded
from ignite_tb_ext.control.averaging.twin import Twin
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.exported import exported_weights
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import Network, models_of, networks
from ignite_tb_ext.engine.ranks import require_on_all, with_all_ranks
from ignite_tb_ext.engine.repeats import without_repeats
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.unchanged.discovery import find_networks

_SHOWN = "_ignite_tb_ext_shown"  # what the copy was last brought up to date for


class Average(Control):
    """Keeps an average of one network's weights, and evaluates it through the live model."""

    shapes_step = needs_every_rank = False
    spans_runs = True
    metric_prefix: ClassVar[str]
    evaluator: Engine | None = None

    refit_data: Iterable[Any] | None = None

    _mean: AveragedWeights | None = None
    _twin: Twin | None = None
    _layers: Mapping[str, nn.Module] = {}  # of batch norm
    _frozen: Sequence[str] = ()  # those that were in eval mode at the latest update
    _is_in_step = _is_refreshing = False

    @property
    def model(self) -> nn.Module:
        """The average: a model of its own, in fp32 and eval mode, that stays up to date."""
        mean = self._up_to_date()
        self._twin = self._twin or Twin(mean.network.model, self._refresh)
        self._refresh()
        if self.attached_engine is not None and is_running(self.attached_engine):
            self._twin.watch()
        return self._twin.model

    @property
    def network(self) -> Network:
        """The one that is averaged."""
        return self._averaged().network

    def exported(self, part: nn.Module | None = None) -> dict[str, Any]:
        """A copy of the average's `state_dict`, on rank 0's CPU. All ranks must call it.

        Args:
            part: The module of the live model whose `state_dict` it is. By default the whole.
        """
        mean = self._averaged()
        model = mean.network.model if part is None else part
        with self._in_live_model():
            return exported_weights(model, mean.network, mean.weights)

    def copy_to_model(self) -> None:
        """Put the average into the live model, to go on with or to save. All ranks must call it."""
        mean = self._up_to_date()
        if not mean.count:
            raise RuntimeError(f"Nothing is averaged yet. {self._how_to_start()}")
        self._refit()
        model, held = mean.network.model, mean.weights | mean.buffers
        in_model = named_parameters(model) | named_buffers(model)
        with unfolded(model), torch.no_grad():
            for name, tensor in (*in_model.items(), *mean.network.parameters.items()):
                if name in held:
                    local_part(tensor).copy_(held[name])

    def check(self, engine: Engine) -> None:
        super().check(engine)
        network = self._averaged().network
        self._layers = with_statistics(network.model)
        if network.replicas.forward_is_collective:
            require_on_all(self, engine, network.replicas.everyone)
        evaluated = None if self.evaluator is None else models_of(self.evaluator).get("model")
        if evaluated is not None and not self._shares_weights(evaluated):
            raise ValueError(
                f"{type(self).__name__}'s evaluator runs another model. Make it from the live one, "
                "which holds the average during the evaluation."
            )

    def state_dict(self) -> dict[str, Any]:
        mean = self._averaged()
        mean.live()
        live = named_parameters(mean.network.model)
        return {
            "weights": copies_of({n: as_shard_of(w, live[n]) for n, w in mean.weights.items()}),
            "buffers": copies_of(mean.buffers),
            "count": mean.count,
            "frozen": list(self._frozen),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        mean = self._averaged()
        live = named_parameters(mean.network.model)
        shards = {n: local_part(sharded_like(w, live.get(n))) for n, w in state["weights"].items()}
        state, live = {**state, "weights": shards}, {n: local_part(p) for n, p in live.items()}
        averaged = {name: weight for name, weight in live.items() if name in shards}
        if state["count"] and (mismatch := describe_mismatch(state["weights"], averaged)):
            raise ValueError(
                f"The saved average does not match the model: {mismatch}. Load it into the "
                "model that it was saved from."
            )
        places = live | named_buffers(mean.network.model)
        mean.weights, mean.buffers = (
            {n: t.to(places.get(n, t).device, copy=True) for n, t in state[key].items()}
            for key in ("weights", "buffers")
        )
        mean.count, mean.layout, mean.is_fitted = state["count"], mean.layout + 1, False
        self._frozen, mean.replaced = state.get("frozen", ()), ""
        mean.see_buffers()
        self._refresh(refits=False)

    def register(self, engine: Engine) -> None:
        self.listen(engine, Events.ITERATION_STARTED, self._enter_step, Stage.FLUSH)
        self.listen(engine, Events.ITERATION_COMPLETED, self._leave_step, Stage.PREPARE)
        self.listen(engine, RunEvents.RETURNING, self._leave_run)
        self.on_step(engine, StepEvents.UPDATE_STARTED, self._note_frozen)

    def _note_frozen(self, step: Step) -> None:
        if self._layers and step.name == self.network.name:
            self._frozen = [name for name, layer in self._layers.items() if not layer.training]

    def _enter_step(self, engine: Engine) -> None:
        self._is_in_step = True
        if self._twin is not None:
            self._twin.watch()

    def _leave_step(self, engine: Engine) -> None:
        self._is_in_step = False

    def _leave_run(self, engine: Engine) -> None:
        self._is_in_step = False
        if (
            self._mean
            and self._twin
            and vars(self._twin.model).get(_SHOWN) == self._stamp(self._mean)
        ):
            self._twin.unwatch()

    def _stamp(self, mean: AveragedWeights) -> tuple[int, int, bool]:
        return mean.layout, mean.count, self._is_in_step

    def _refit_batches(self, engine: Engine) -> tuple[Any, int | None]:
        """The data to refit batch norm on, and how many of its batches to use."""
        raise NotImplementedError

    def _fitted(self, model: nn.Module, evaluator: Engine | None) -> dict[str, Tensor]:
        """Batch norm's statistics for the weights that this model holds."""
        engine = self.require_engine()
        source, length = self._refit_batches(engine)
        with preserve_state(engine, model, source, evaluation=True), unobserved(), eval_mode(model):
            seed_everything(0, with_devices=True)
            arguments = self.network, model, islice(unshared_loader(source), length), evaluator
            was_in_step, self._is_in_step = self._is_in_step, True  # the step may use `.model`
            try:
                is_own = self.refit_data is None
                return refit_batch_norm(engine, *arguments, self._frozen, through_step=is_own)
            finally:
                self._is_in_step = was_in_step

    def _needs_refit(self) -> bool:
        mean, engine = self._averaged(), self.attached_engine
        has_data = engine is not None and (self.refit_data or engine.state.dataloader) is not None
        return bool(
            mean.count and not mean.is_fitted and has_data and with_statistics(mean.network.model)
        )

    def _refit(self, evaluator: Engine | None = None) -> None:
        """Fit batch norm to the average, in the live model. All ranks must call it."""
        if self._needs_refit():
            mean, engine = self._averaged(), self.require_engine()
            with mean.in_live_model(), with_all_ranks(self, engine, engine.state.iteration):
                mean.fit(self._fitted(mean.network.model, evaluator or self.evaluator))

    def _refresh(self, *, refits: bool = True) -> None:
        """Bring `model` up to date, if anyone has asked for it. This needs no other rank."""
        self._catch_up()
        mean, twin = self._mean, self._twin
        if mean is None or twin is None or self._is_refreshing:
            return
        # The stamp is on the copy, so that whoever restores the copy also restores that.
        before = vars(twin.model).get(_SHOWN)
        if before == self._stamp(mean):
            return
        self._is_refreshing = True
        try:
            with torch.inference_mode(False), torch.no_grad():
                anew = before is None or before[0] != mean.layout
                twin.show(mean.live(), mean.weights | copies_of(mean.buffers), anew=anew)
            if self._is_in_step:
                use_batch_statistics(twin.model, mean.network.model)
            elif refits and self._needs_refit():
                set_buffers(twin.model, self._fitted(twin.model, None))
            elif self._needs_refit():  # that waits for its first use
                twin.watch()
                return
            vars(twin.model)[_SHOWN] = self._stamp(mean)
        finally:
            self._is_refreshing = False

    def _how_to_start(self) -> str:
        return "Train for at least one update first."

    def _candidates(self, engine: Engine) -> list[Network]:
        return [*self.networks(engine)]

    def _catch_up(self) -> None:
        """Add the weights that have waited for the step function to finish with them."""

    def _averaged(self) -> AveragedWeights:
        self._catch_up()
        if self._mean is not None and self.attached_engine is None:
            return self._mean
        if not networks(engine := self.require_engine()):  # no run has looked for them yet
            find_networks(engine)  # one rank may ask alone, so no run is announced
        found = self._candidates(engine)
        if len(found) != 1:
            raise ValueError(
                f"{type(self).__name__} averages one network, but finds {len(found)}. Build the "
                "trainer with create_trainer(), or name one of several with only=."
            )
        if self._mean is None or self._mean.network is not found[0]:
            self._mean, self._twin = AveragedWeights(found[0]), None
        return self._mean

    def _up_to_date(self) -> AveragedWeights:
        """The mean, after whatever has been done to the live model since the latest update."""
        mean, engine = self._averaged(), self.attached_engine
        mean.live()
        if not self._is_in_step:
            mean.follow_buffers()
        if mean.replaced and mean.count and not (engine is not None and is_running(engine)):
            raise RuntimeError(
                f"{type(self).__name__} has averaged {mean.replaced!r}, which the model no longer "
                "has. Take .model, or call copy_to_model(), before you change the model's layers."
            )
        return mean

    def _shares_weights(self, model: nn.Module) -> bool:
        return not {*model.parameters()}.isdisjoint(self._averaged().network.model.parameters())

    @contextmanager
    def _in_live_model(self, *preserved: Any) -> Iterator[None]:
        mean, engine = self._averaged(), self.require_engine()
        model = mean.network.model
        # The weights are swapped outside `preserve_state`, which has FSDP drop its gathered copy.
        with mean.in_live_model(), preserve_state(engine, *preserved, model, evaluation=True):
            set_buffers(model, {n: b for n, b in mean.buffers.items() if n.endswith(STATISTICS)})
            yield

    def _evaluate(self, evaluator: Engine, data: Any, length: int | None = None) -> dict[str, Any]:
        """Add the average's metrics to the evaluator's, under the prefix, and return them."""
        self._refit(evaluator)
        with (
            self._in_live_model(*models_used_by(evaluator), data),
            without_repeats(evaluator, data) as trimmed,
        ):
            batches = unshared_loader(trimmed)
            found = dry_evaluation(
                evaluator, batches if length is None else islice(batches, length)
            )
        metrics = {self.metric_prefix + name: value for name, value in found.items()}
        evaluator.state.metrics.update(metrics)
        return metrics
