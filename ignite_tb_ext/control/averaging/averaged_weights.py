"""The running average of a network's weights, and the ways to run a model with them."""

from collections.abc import Iterable, Iterator, Mapping
from contextlib import ExitStack, contextmanager

from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.kernels_compat import copy_all, lerp_all
from ignite_tb_ext._compat.torch_compat import same_version_afterwards, tensor_version
from ignite_tb_ext._torch.dtensors import local_part
from ignite_tb_ext._torch.modules import named_buffers, named_parameters
from ignite_tb_ext._torch.pieces import pieces
from ignite_tb_ext.control.averaging.folding import merged_layers, unfolded
from ignite_tb_ext.control.averaging.twin import widened
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.state.snapshot import Snapshot
from ignite_tb_ext.state.walk import Scope, walk

STATISTICS = ("running_mean", "running_var", "num_batches_tracked")


class AveragedWeights:
    """Holds the mean in at least fp32. Under FSDP each rank holds that of its own shards.

    Attributes:
        count: How many sets of weights are in the mean.
        weights: By name. One that is not among them is its own average.
        buffers: By name. They are not averaged: the latest, until batch norm's are refitted.
        is_fitted: Whether batch norm's statistics are those of the present mean.
        layout: Changes whenever `weights` holds other tensors.
        replaced: An averaged weight that has made way for others since the latest `add`, if any.
    """

    def __init__(self, network: Network) -> None:
        self.network = network
        self.count = self.layout = 0
        self.weights: dict[str, Tensor] = {}
        self.buffers: dict[str, Tensor] = {}
        self.is_fitted, self.replaced = False, ""
        self._versions: dict[str, tuple[int, int]] = {}  # of the live buffers, when last seen
        self._outside: set[str] = set()  # what the optimizer holds beside the model's weights
        self._names: dict[Tensor, str] = {}  # that the model's weights had when last seen

    def clear(self) -> None:
        self.count, self.weights, self.buffers, self.replaced = 0, {}, {}, ""
        self.layout += 1

    def start(self, names: Iterable[str]) -> None:
        """Average these weights too, from their present values on."""
        if new := {*names} - self.weights.keys() - self._outside:
            live = self.live()
            self.weights |= {name: widened(weight) for name, weight in live.items() if name in new}
            self._outside |= new - live.keys()
            self.layout += 1

    def add(self, share: float) -> None:
        """Move the average by this share of the way to the live weights. The first are copied."""
        self.count, self.is_fitted = self.count + 1, False
        live, means, ends = self.live(), [], []
        self.replaced = ""
        for name, mean in self.weights.items():
            weight = live[name]
            if self.count == 1 or not (mean.is_floating_point() or mean.is_complex()):
                mean.copy_(weight)
            elif mean.dtype == weight.dtype and mean.device == weight.device:
                means.append(mean)
                ends.append(weight)
            else:
                for part, latest in zip(pieces(mean), pieces(weight), strict=True):
                    part.lerp_(latest.to(part), share)
        lerp_all(means, ends, share)
        self.take_buffers()

    def take_buffers(self) -> None:
        live = {name: buffer.detach() for name, buffer in self.see_buffers().items()}
        if [(n, b.shape) for n, b in live.items()] == [
            (n, b.shape) for n, b in self.buffers.items()
        ]:
            copy_all(list(self.buffers.values()), list(live.values()))
        else:
            self.buffers = {name: widened(buffer) for name, buffer in live.items()}

    def see_buffers(self) -> dict[str, Tensor]:
        """The live ones. `follow_buffers` takes those that change from now on."""
        live = named_buffers(self.network.model)
        self._versions = {name: (id(b), tensor_version(b)) for name, b in live.items()}
        return live

    def follow_buffers(self) -> None:
        """Take what has changed since the latest update, such as a mask, batch norm's aside."""
        before, live = self._versions, self.see_buffers()
        changed = [name for name in live if before.get(name) != self._versions[name]]
        if changed := [name for name in changed if not name.endswith(STATISTICS)]:
            self.buffers |= {name: widened(live[name]) for name in changed}
            self.layout += 1

    def fit(self, statistics: Mapping[str, Tensor]) -> None:
        self.buffers |= {name: widened(values) for name, values in statistics.items()}
        self.is_fitted = True

    @contextmanager
    def in_live_model(self) -> Iterator[None]:
        """Put the mean into the live model, so that any evaluator or wrapper runs it.

        Use this with `preserve_state`, which restores the buffers.
        """
        model = self.network.model
        self.live()
        weights = named_parameters(model)
        live = {name: weights[name] for name in self.weights if self.count}
        # Merging again would round them.
        merged = [weight for layer in merged_layers(model) for weight in layer.parameters()]
        # The model's flags come back with its weights, which its forward pass may rescale.
        flags = Snapshot(walk({Scope.MODEL: [("model", model)]}))
        with flags, _put_back(merged), unfolded(model), _put_back(live.values()):
            for name, weight in live.items():
                _values(weight).copy_(self.weights[name])
            yield

    def live(self) -> dict[str, Tensor]:
        """The live weights, by name. An average follows its weight when pruning renames that."""
        weights = {n: p for n, p in named_parameters(self.network.model).items() if not is_lazy(p)}
        if (names := {weight: name for name, weight in weights.items()}) != self._names:
            self._follow(names)
        updated = self.network.parameters  # the fp32 master weights, where there are any
        live = {
            name: local_part(updated.get(name, w) if self.network.masters else w).detach()
            for name, w in weights.items()
        }
        for name in [name for name, mean in self.weights.items() if mean.shape != live[name].shape]:
            self.weights[name], self.layout = widened(live[name]), self.layout + 1
        return live

    def _follow(self, names: dict[Tensor, str]) -> None:
        """The model has these weights now."""
        renamed = {old: names[weight] for weight, old in self._names.items() if weight in names}
        present, earlier = set(names.values()), set(self._names.values())
        for weight, old in self._names.items():
            if old in present or old not in self.weights:
                continue
            if old == f"{renamed.get(old)}_orig":  # `prune.remove` has multiplied it by its mask
                self.weights[old] = self.weights[old] * (_values(weight) != 0)
            elif present - earlier and (old not in renamed or "parametrizations." in old):
                self.replaced = old
        means = {renamed.get(name, name): mean for name, mean in self.weights.items()}
        self.weights = {name: mean for name, mean in means.items() if name in present}
        self._names, self.layout = names, self.layout + 1


def _values(weight: Tensor) -> Tensor:
    """Writing into them leaves no sign of a change for master weights to follow."""
    return local_part(weight).data


@contextmanager
def _put_back(weights: Iterable[Tensor]) -> Iterator[None]:
    kept = {weight: _values(weight).to("cpu", copy=True) for weight in weights}
    with ExitStack() as undo:
        for weight, values in kept.items():
            undo.enter_context(same_version_afterwards(weight))
            undo.callback(lambda own, kept: _values(own).copy_(kept), weight, values)
        yield
