"""One stretch of a run, as `Phases` carries it out and as observers see it."""

from collections.abc import Iterable, Mapping
from dataclasses import KW_ONLY, dataclass
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext._checks import checked_data, positive_int, positive_number
from ignite_tb_ext._torch.optimizers import Optimizers, as_optimizers


@dataclass(eq=False, repr=False)
class Phase:
    """A stretch of training, for `Phases`. What it leaves out is the trainer's own.

    Args:
        epochs: Its length. A fraction makes its last epoch short: 1.5 is a whole one and a half.
        data: Its training data, in place of what `run` was given.
        optimizer: Its optimizer or list of them; with several networks, a dict of those by name.
        valid_data: What `Validate` runs on, and `ImageGrids` shows as `valid`, during it.
        epoch_length: Batches in a whole epoch. By default the length of the data.
        name: For your handlers to tell it by.
    """

    epochs: float
    data: Iterable[Any] | None = None
    optimizer: Optimizers | Mapping[str, Optimizers] | None = None
    _: KW_ONLY
    valid_data: Iterable[Any] | None = None
    epoch_length: int | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        positive_number("epochs", self.epochs)
        if self.epoch_length is not None:
            positive_int("epoch_length", self.epoch_length)
        if self.data is not None and not isinstance(self.data, Iterable):
            raise TypeError(
                f"data must be a loader or a list of batches, got {type(self.data).__name__}. An "
                "optimizer goes in optimizer=."
            )
        if self.valid_data is not None:
            checked_data("valid_data", self.valid_data)
        if isinstance(self.optimizer, Mapping):
            self.optimizer = {name: as_optimizers(own) for name, own in self.optimizer.items()}
        elif self.optimizer is not None:
            as_optimizers(self.optimizer)

    def __repr__(self) -> str:
        return f"Phase({self.epochs}{'' if self.name is None else f', name={self.name!r}'})"


def current_phase(engine: Engine) -> Phase | None:
    phase = getattr(engine.state, "phase", None)
    return phase if isinstance(phase, Phase) else None
