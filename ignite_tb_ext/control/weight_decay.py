"""Decoupled weight decay, for any optimizer."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from ignite.engine import Engine

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext._compat.kernels_compat import multiply_all
from ignite_tb_ext._torch.modules import is_normalisation, named_modules
from ignite_tb_ext.control.support.rates import require_rates
from ignite_tb_ext.core import RunEvents, Stage, StepEvents
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.network import Network, current_network
from ignite_tb_ext.engine.step import Step


class WeightDecay(Control):
    """Shrinks the weights before each update: `p ← p·(1 − lr·rate)`, with each group's own `lr`.

    As in AdamW, a parameter without a gradient is left alone. It takes the place of the optimizer's
    own `weight_decay`, which is zero during each update. To spare a group, give it a rate of 0.

    Args:
        rate: One rate, or a list with one for each group of the network's optimizers.
        biases: Whether biases decay.
        normalization: Whether the parameters of normalisation layers decay.
        only: The name of the one network to act on.

    Examples:
        >>> WeightDecay(0.01, biases=False, normalization=False).attach(trainer)
    """

    decides = "the weight decay"

    def __init__(
        self,
        rate: float | Sequence[float],
        *,
        biases: bool = True,
        normalization: bool = True,
        only: str | None = None,
    ) -> None:
        super().__init__(only=only)
        self.rate: float | list[float] = (
            [positive_number("rate", value, or_zero=True) for value in rate]
            if isinstance(rate, list | tuple)
            else positive_number("rate", rate, or_zero=True)
        )
        self.biases = biases
        self.normalization = normalization
        self._exempt: dict[str, set[str]] = {}
        self._suspended: list[tuple[dict[str, Any], Any]] = []  # groups, with their own decay

    def register(self, engine: Engine) -> None:
        self.on_step(engine, StepEvents.UPDATE_STARTED, self._decay)
        ends = StepEvents.UPDATE_COMPLETED | StepEvents.UPDATE_SKIPPED
        self.listen(engine, ends, self._give_decay_back, Stage.PREPARE)
        self.listen(engine, RunEvents.RETURNING, self._give_decay_back)

    def check(self, engine: Engine) -> None:
        super().check(engine)
        for network in self.networks(engine):
            require_rates("WeightDecay", network)
            self._checked_groups(network)
            self._exempt[network.name] = self._exempt_names(network)

    def group_settings(self, index: int, group: Mapping[str, Any]) -> dict[str, float]:
        own = {"weight_decay": 0.0} if "weight_decay" in group else {}
        return own | {"decoupled_weight_decay": self._rate_of(index)}

    def _give_decay_back(self, engine: Engine) -> None:
        while self._suspended:
            group, decay = self._suspended.pop()
            group["weight_decay"] = decay

    def _rate_of(self, index: int) -> float:
        return self.rate[index] if isinstance(self.rate, list) else self.rate

    def _checked_groups(self, network: Network) -> list[dict[str, Any]]:
        groups = network.groups
        if isinstance(self.rate, list) and len(self.rate) != len(groups):
            raise ValueError(
                f"WeightDecay has {len(self.rate)} rates, but {network.name!r} has {len(groups)} "
                "parameter groups. Pass one rate, or one for each group."
            )
        return groups

    def _exempt_names(self, network: Network) -> set[str]:
        names = set()
        for prefix, module in named_modules(network.model).items():
            spared = not self.normalization and is_normalisation(module)
            for name, _ in module.named_parameters(prefix, recurse=False):
                # Also an LSTM's bias_ih_l0, and attention's in_proj_bias.
                is_bias = "bias" in name.rpartition(".")[2].split("_")
                if spared or (is_bias and not self.biases):
                    names.add(name)
        return names

    def _decay(self, step: Step) -> None:
        network, exempt = current_network(self.require_engine()), self._exempt[step.name]
        decaying = {p for name, p in step.parameters.items() if name not in exempt}
        for index, group in enumerate(self._checked_groups(network)):
            if isinstance(own := group.get("weight_decay"), torch.Tensor) or own:
                self._suspended.append((group, own))
                group["weight_decay"] = own * 0
            weights = [p for p in network.members(group) if p in decaying and p.grad is not None]
            if weights and self._rate_of(index):
                # Prodigy and D-Adaptation estimate the rate, and `lr` is only a factor of it.
                estimate = group.get("d", 1) if "growth_rate" in group else 1
                share = group["lr"] * (estimate * self._rate_of(index))
                self._warn_of_rounding(weights, share)
                with torch.no_grad():
                    multiply_all(weights, 1 - share)

    def _warn_of_rounding(self, weights: list[torch.Tensor], share: Any) -> None:
        for dtype in {weight.dtype for weight in weights} & {torch.float16, torch.bfloat16}:
            if isinstance(share, float) and 0 < share < torch.finfo(dtype).eps:
                self.warn_once(
                    dtype,
                    f"WeightDecay shrinks weights by {share:.1e} of their size, which {dtype} "
                    "rounds away. Keep the model in fp32, with "
                    "MixedPrecision(master_weights=True).",
                )
