"""A run in stretches, each with its own data and optimizer."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence, Sized
from contextlib import contextmanager
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor
from torch.optim import Optimizer

from ignite_tb_ext import _compat
from ignite_tb_ext.control.mixed_precision import MixedPrecision
from ignite_tb_ext.engine.attachments import handlers_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.events import PhaseEvents
from ignite_tb_ext.engine.modules import named_parameters
from ignite_tb_ext.engine.network import as_optimizers, networks
from ignite_tb_ext.engine.order import Stage
from ignite_tb_ext.engine.phase import Phase
from ignite_tb_ext.engine.stepper import Stepper, _refuse_closure


class Phases(Control):
    """Runs a list of `Phase`s one after another, and fires `PhaseEvents`.

    The phases set the length of the run: call `trainer.run(data)`, or `trainer.run()` if each has
    its own data. A phase ends with an epoch, a short one if its length has a fraction, so that
    accumulation, validation and whatever else goes by epochs close with it. Phases in a row that
    share their data go on through it; other data starts from its beginning.

    Args:
        phases: In the order of running.

    Examples:
        >>> adam = torch.optim.Adam(model.parameters())
        >>> Phases([Phase(0.5, name="warm-up"), Phase(2, optimizer=adam)]).attach(trainer)
        >>> @trainer.on(PhaseEvents.PHASE_COMPLETED)
        ... def report(engine):
        ...     print(engine.state.phase, engine.state.iteration)
        >>> _ = trainer.run(loader)
        Phase(0.5, name='warm-up') 2
        Phase(2) 10
    """

    _claim = "the phases"
    _shapes_step = False

    def __init__(self, phases: Sequence[Phase]) -> None:
        super().__init__()
        self.phases = list(phases) if isinstance(phases, Iterable) else []
        if not self.phases or not all(isinstance(each, Phase) for each in self.phases):
            raise TypeError(
                f"phases must be a list of Phase, got {phases!r}. Pass one such as "
                "[Phase(1, data=small), Phase(2, data=large)]."
            )
        self._plan: list[tuple[int, int]] = []  # for each epoch: its phase's number, its length
        self._number = 0  # of the phase that is in place, from 1
        # The trainer's own.
        self._data: Iterable[Any] | None = None
        self._epoch_length: int | None = None
        self._optimizers: dict[str, list[Optimizer]] = {}
        self._loaded: Mapping[str, Any] | None = None  # waits for the run to start

    def register(self, engine: Engine) -> None:
        if _compat.is_running(engine):
            raise RuntimeError("Phases lays out a whole run. Attach it before calling run().")
        if all(phase.data is not None for phase in self.phases):
            engine.state.epoch_length = engine.state.epoch_length or 1  # or `run()` would refuse
        self.listen(engine, Events.STARTED, self._start_run)
        self.listen(engine, Events.EPOCH_STARTED, self._start_epoch, Stage.WINDOW)
        self.listen(engine, Events.EPOCH_COMPLETED, self._end_epoch, Stage.REPORT)
        ends = Events.EPOCH_COMPLETED | Events.TERMINATE_SINGLE_EPOCH | Events.TERMINATE
        self.listen(engine, ends, self._keep_running, Stage.FLUSH)

    def unregister(self, engine: Engine) -> None:
        self.reset(engine)
        self._optimizers = {}
        if not _compat.is_running(engine):
            engine.state.epoch_length = None

    def reset(self, engine: Engine) -> None:
        self._use_optimizers(engine, self._optimizers)
        self._number = 0
        vars(engine.state).update(phase=None, phase_number=0)

    def state_dict(self) -> dict[str, Any]:
        """The phase, and what is at rest in it but will train again: optimizers, exact weights."""
        if self._loaded is not None:
            return dict(self._loaded)
        return {
            "number": self._number,
            "optimizers": {key: each.state_dict() for key, each in self._resting().items()},
            "weights": {key: each.clone() for key, each in self._resting_weights().items()},
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go through the phases' starts again. Load all else afterwards: they may change it."""
        if state["number"] > len(self.phases):
            raise ValueError(
                f"The saved run is in phase {state['number']}, but there are {len(self.phases)} "
                "phases. Resume it with the phases that it was started with."
            )
        engine, self._loaded = self._engine, state
        if engine is None or not _compat.is_running(engine):
            return
        self._loaded = None
        if self._number > state["number"]:
            self.reset(engine)
        for number in range(self._number + 1, state["number"] + 1):
            self._enter(engine, number)
        for key, optimizer in self._resting().items():
            if key in state["optimizers"]:
                with _in_fp32(engine):
                    optimizer.load_state_dict(state["optimizers"][key])
        for key, weight in self._resting_weights().items():
            if key in state["weights"]:
                weight.copy_(state["weights"][key])
        engine.state.dataloader = self._data_of(max(self._number, 1))

    def _prepare(self, engine: Engine) -> None:
        state = engine.state
        # A run that goes on after a stop or an error finds the lengths that were set here.
        ours = (len(self._plan), max((length for _, length in self._plan), default=0))
        if not self._plan or not (
            state.iteration or (state.max_epochs, state.epoch_length) == ours
        ):
            self._epoch_length = state.epoch_length
        elif state.dataloader is not self._data and isinstance(state.dataloader, Sized):
            self._epoch_length = None
        self._data = state.dataloader
        for network in networks(engine):
            self._optimizers.setdefault(network.name, network.optimizers)
        self._plan = [
            (number, length)
            for number, phase in enumerate(self.phases, 1)
            for length in _epochs(phase.epochs, self._length_of(number))
        ]
        rounded = math.ceil(round(sum(phase.epochs for phase in self.phases), 9))
        if state.max_iters is not None or state.max_epochs not in (1, rounded, len(self._plan)):
            raise ValueError(
                f"The phases set the length of the run, to {len(self._plan)} epochs. Call run() "
                "without max_epochs and max_iters."
            )
        state.max_epochs = len(self._plan)
        state.dataloader = self._data_of(self._plan[min(state.epoch, len(self._plan) - 1)][0])
        self._keep_running(engine)

    def check(self, engine: Engine) -> None:
        for number in range(1, len(self.phases) + 1):
            self._optimizers_of(engine, number)

    def _start_run(self, engine: Engine) -> None:
        if engine.state.iteration and not self._number and len({n for _, n in self._plan}) > 1:
            raise RuntimeError(
                "Ignite works a resumed run's epoch out from its iteration, which goes wrong when "
                "the phases' epochs differ in length. Resume with AutoResume."
            )
        if self._loaded is not None:
            self.load_state_dict(self._loaded)
        engine.state.max_epochs = len(self._plan)
        self._keep_running(engine)

    def _keep_running(self, engine: Engine) -> None:
        """Between epochs, Ignite ends a run that has reached `epoch_length * max_epochs`."""
        engine.state.epoch_length = max(length for _, length in self._plan)

    def _start_epoch(self, engine: Engine) -> None:
        number, engine.state.epoch_length = self._plan[engine.state.epoch - 1]
        data = self._data_of(number)
        if data is not engine.state.dataloader:
            # As if the old data had run out. Ignite then makes the new iterator as it always does,
            # after every handler on this event.
            engine.set_data(())
            engine.state.dataloader = data
        if number != self._number:
            self._enter(engine, number)

    def _end_epoch(self, engine: Engine) -> None:
        following = self._plan[engine.state.epoch :][:1]
        if not following or following[0][0] != self._number:
            _compat.fire(engine, PhaseEvents.PHASE_COMPLETED)

    def _enter(self, engine: Engine, number: int) -> None:
        self._number = number
        self._use_optimizers(engine, self._optimizers_of(engine, number))
        vars(engine.state).update(phase=self.phases[number - 1], phase_number=number)
        _compat.fire(engine, PhaseEvents.PHASE_STARTED)

    def _data_of(self, number: int) -> Iterable[Any] | None:
        data = self.phases[number - 1].data
        return self._data if data is None else data

    def _length_of(self, number: int) -> int:
        phase = self.phases[number - 1]
        length = phase.epoch_length or (self._epoch_length if phase.data is None else None)
        try:
            length = length or len(self._data_of(number))  # type: ignore[arg-type]
        except TypeError:
            raise ValueError(
                f"The data of phase {number} has no length. Pass Phase(..., epoch_length=)."
            ) from None
        if not length:
            raise ValueError(f"The data of phase {number} is empty. Give it at least one batch.")
        return length

    def _optimizers_of(self, engine: Engine, number: int) -> dict[str, list[Optimizer]]:
        given = self.phases[number - 1].optimizer
        if given is None:
            return self._optimizers
        names = [stepper.name for stepper in handlers_of(engine, Stepper)]
        if not names:
            raise RuntimeError(
                f"Phase {number} has an optimizer, which only a Stepper can take on. Build the "
                "trainer with create_trainer(), or step through a Stepper."
            )
        by_name = given if isinstance(given, Mapping) else {names[0]: given}
        if by_name.keys() - names or (by_name is not given and len(names) > 1):
            raise ValueError(
                f"Phase {number} must name the network of each optimizer, among "
                f"{', '.join(map(repr, names))}. Pass optimizer={{{names[0]!r}: optimizer}}."
            )
        own = {name: as_optimizers(each) for name, each in by_name.items()}
        for optimizer in (each for optimizers in own.values() for each in optimizers):
            _refuse_closure(optimizer)
        return self._optimizers | own

    def _use_optimizers(self, engine: Engine, optimizers: Mapping[str, list[Optimizer]]) -> None:
        for stepper in handlers_of(engine, Stepper):
            if optimizers.get(stepper.name, stepper.optimizers) == stepper.optimizers:
                continue
            # Master weights live in the optimizer. They pass through the model, in fp32.
            holders = [p for p in handlers_of(engine, MixedPrecision) if stepper.name in p._masters]
            for precision in holders:
                precision._masters.pop(stepper.name).remove()
            stepper._clear_gradients()
            stepper.optimizers = optimizers[stepper.name]
            for precision in holders:
                precision._prepare(engine)

    def _resting(self) -> dict[str, Optimizer]:
        """The optimizers that are not in use now and will be later, by the place of that use."""
        engine = self._engine
        if engine is None or not self._number:
            return {}
        seen = {each for network in networks(engine) for each in network.optimizers}
        resting = {}
        for number in range(self._number + 1, len(self.phases) + 1):
            for name, optimizers in self._optimizers_of(engine, number).items():
                for index, optimizer in enumerate(optimizers):
                    if optimizer not in seen:
                        seen.add(optimizer)
                        resting[f"{number}/{name}/{index}"] = optimizer
        return resting

    def _resting_weights(self) -> dict[str, Tensor]:
        """Under master weights, the fp32 values of what only the resting optimizers train."""
        groups = [group for each in self._resting().values() for group in each.param_groups]
        wanted = {parameter for group in groups for parameter in group["params"]}
        precisions = handlers_of(self._require_engine(), MixedPrecision) if wanted else []
        return {
            f"{network}/{name}": masters._half.originals[parameter]
            for precision in precisions
            for network, masters in precision._masters.items()
            for name, parameter in named_parameters(masters._stepper.model).items()
            if parameter in wanted and parameter in masters._half.originals
        }


def planned_epochs(engine: Engine) -> list[int]:
    """The length of each epoch of a run that has phases; else nothing."""
    return [length for phases in handlers_of(engine, Phases) for _, length in phases._plan]


@contextmanager
def _in_fp32(engine: Engine) -> Iterator[None]:
    """Torch rounds a loaded state to its weights' type, which master weights may have halved."""
    models = [each.model for each in networks(engine) if each._masters is not None]
    halved = {w: w.data for model in models for w in model.parameters() if w.element_size() == 2}
    for weight in halved:
        weight.data = weight.data.float()
    try:
        yield
    finally:
        for weight, data in halved.items():
            weight.data = data


def _epochs(epochs: float, length: int) -> list[int]:
    whole, rest = divmod(max(math.floor(epochs * length + 0.5), 1), length)
    return [length] * whole + [rest] * (rest > 0)
