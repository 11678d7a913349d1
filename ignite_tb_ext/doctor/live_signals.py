"""What a rule can ask about the run itself, while it examines."""

from collections.abc import Iterator, Sequence, Sized
from contextlib import suppress
from functools import cached_property
from typing import Any, Literal, NamedTuple

from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._torch.modules import named_modules, unwrap
from ignite_tb_ext.core.run import Run
from ignite_tb_ext.doctor.digest import Digest
from ignite_tb_ext.doctor.memory import Memory
from ignite_tb_ext.doctor.probe import Probe
from ignite_tb_ext.doctor.recording import Call, Forward
from ignite_tb_ext.doctor.series import NetworkSignals
from ignite_tb_ext.doctor.watched_step import CannotRunError, WatchedStep
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.state.fields import unsaved

Occasion = Literal[
    "examination",  # every so many iterations
    "step",  # after a watched step
    "order",  # also after one that was watched only for the order of its backward pass and update
    "probe",  # once, with a batch to probe
    "evaluated step",  # after the first step of a watched evaluation
    "evaluation",  # after that evaluation
    "data",  # when the digest of training batches has grown
]


class DryRun(NamedTuple):
    """What `preflight` knows of the real run, whose handlers it leaves out.

    Attributes:
        may_set_modes: Whether the trainer, and the evaluator, has a handler that might.
    """

    data: Any
    may_set_modes: tuple[bool, bool]
    may_step_schedulers: bool
    evaluates_training_data: bool


class LiveSignals(WatchedStep):
    """The part of `Signals` that holds tensors and engines, and so lasts only for one occasion.

    Attributes:
        engine: The trainer.
        memory: What rules keep from one turn to the next.
        training_data: A digest of the early training batches.
        follows_update: The networks that were updated in the iteration before the watched step.
        evaluator: The engine of the watched evaluation.
        validation_data: A digest of its first batches.
        predictions: Its outputs and their targets, on the CPU.
        has_all_predictions: Whether those are of the whole evaluation.
        indices: In their data set, of the samples of the watched step or evaluation, if known.
        peers: For each rank, a sum of its weights, and its first samples' hashes.
        dry_run: What `preflight` knows of the real run.
    """

    iteration: int
    networks: dict[str, NetworkSignals]
    engine: Engine
    occasion: Occasion
    memory: Memory
    training_data: Digest
    follows_update: frozenset[str] = frozenset()
    validation_data: Digest = unsaved(Digest())
    predictions: tuple[Tensor, Tensor] | None = None
    has_all_predictions: bool = False
    indices: Sequence[int] = ()
    peers: Sequence[dict[str, Any]] = ()
    dry_run: DryRun | None = None
    _probes: dict[str, Probe] = unsaved({})

    @cached_property
    def live_networks(self) -> list[Network]:
        """The trainer's `Network`s themselves."""
        return networks(self.engine)

    @property
    def planned(self) -> int | None:
        """How many iterations the run is to have."""
        return Run(self.engine).plan.iterations if self.dry_run is None else None

    @property
    def loader(self) -> Any:
        """The training data."""
        return self.engine.state.dataloader if self.dry_run is None else self.dry_run.data

    @property
    def epoch_length(self) -> int | None:
        if self.dry_run is None:
            return self.engine.state.epoch_length
        with suppress(TypeError):  # a loader of a stream has no length
            return len(self.loader) if isinstance(self.loader, Sized) else None
        return None

    @cached_property
    def modules(self) -> dict[nn.Module, str]:
        """The networks' modules, each with its name as findings give it."""
        return {
            module: self.networks[network.name].where(name)
            for network in reversed(self.live_networks)
            for name, module in named_modules(network.model).items()
        }

    def look_closer(self) -> None:
        """Say that there is a sign of trouble, so that the doctor examines often again."""
        self.memory.troubled = self.iteration

    def where(self, call: Call | None, otherwise: str = "loss") -> str:
        """The module that has made a call. An evaluator's loss has a name of its own."""
        otherwise = "validation loss" if self.evaluator and otherwise == "loss" else otherwise
        return self.modules.get(call.module, otherwise) if call and call.module else otherwise

    def trained(self) -> list[Network]:
        if not self.live_networks:
            raise CannotRunError(
                "the step has no optimizer; attach StepEventsAdapter(model, optimizer)"
            )
        return self.live_networks

    def forwards(self) -> Iterator[tuple[Network, Forward]]:
        """Each network that was called as a whole, with that call."""
        found = self.recording.forwards if self.calls and self.recording else {}
        pairs = [(network, found.get(unwrap(network.model))) for network in self.trained()]
        if not any(forward for _, forward in pairs):
            raise CannotRunError("the step does not call the model as a whole, as model(...)")
        return ((network, forward) for network, forward in pairs if forward is not None)

    def probes(self) -> Iterator[tuple[Network, Probe]]:
        """Each network that was called as a whole, with a `Probe` that repeats that call."""
        for network, _ in self.forwards():
            if (probe := self.probe_of(network)) is None:
                raise CannotRunError("a sharded model is not probed")
            yield network, probe

    def probe_of(self, network: Network) -> Probe | None:
        forward = self.recording.forwards.get(unwrap(network.model)) if self.recording else None
        if forward is not None and not network.replicas.sharded:
            return self._probes.setdefault(network.name, Probe(forward, self.reached))
        return None
