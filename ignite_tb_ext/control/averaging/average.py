"""What the handlers that average weights have in common."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar

import torch
from ignite.engine import Engine
from torch import nn

from ignite_tb_ext._distributed.shards import sharded_like
from ignite_tb_ext._torch.devices import copies_of
from ignite_tb_ext._torch.dtensors import as_shard_of, local_part
from ignite_tb_ext._torch.modules import named_buffers, named_parameters
from ignite_tb_ext._torch.shapes import describe_mismatch
from ignite_tb_ext.control.averaging.averaged_weights import AveragedWeights
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import Network, models_of
from ignite_tb_ext.engine.ranks import require_on_all


class Average(Control):
    """Keeps an average of one network's weights, and evaluates it through the live model."""

    shapes_step = needs_every_rank = False
    spans_runs = True
    metric_prefix: ClassVar[str]
    evaluator: Engine | None = None

    _mean: AveragedWeights | None = None

    @property
    def model(self) -> nn.Module:
        """The average: a model of its own, in fp32 and eval mode, that stays up to date."""
        return self._averaged().model

    def copy_to_model(self) -> None:
        """Put the average into the live model, to go on with or to save. All ranks must call it."""
        mean = self._averaged()
        if not mean.count:
            raise RuntimeError(f"Nothing is averaged yet. {self._how_to_start()}")
        model, held = mean.network.model, mean.weights | mean.buffers
        in_model = named_parameters(model) | named_buffers(model)
        with torch.no_grad():
            for name, tensor in (*in_model.items(), *mean.network.parameters.items()):
                if name in held:
                    local_part(tensor).copy_(held[name])

    def check(self, engine: Engine) -> None:
        super().check(engine)
        network = self._averaged().network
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
        live = named_parameters(mean.network.model)
        return {
            "weights": copies_of({n: as_shard_of(w, live[n]) for n, w in mean.weights.items()}),
            "buffers": copies_of(mean.buffers),
            "count": mean.count,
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
        mean.count = state["count"]
        mean.publish()

    def _how_to_start(self) -> str:
        return "Train for at least one update first."

    def _candidates(self, engine: Engine) -> list[Network]:
        return self.networks(engine)

    def _averaged(self) -> AveragedWeights:
        if self._mean is not None and self.attached_engine is None:
            return self._mean
        found = self._candidates(self.require_engine())
        if len(found) != 1:
            raise ValueError(
                f"{type(self).__name__} averages one network, but finds {len(found)}. Build the "
                "trainer with create_trainer(), or name one of several with only=."
            )
        if self._mean is None or self._mean.network is not found[0]:
            self._mean = AveragedWeights(found[0])
        return self._mean

    def _shares_weights(self, model: nn.Module) -> bool:
        return not {*model.parameters()}.isdisjoint(self._averaged().network.model.parameters())

    def _evaluate(self, evaluator: Engine, batches: Iterable[Any]) -> dict[str, Any]:
        """Add the live model's metrics to the evaluator's, under the prefix, and return them."""
        found = dry_evaluation(evaluator, batches)
        metrics = {self.metric_prefix + name: value for name, value in found.items()}
        evaluator.state.metrics.update(metrics)
        return metrics
