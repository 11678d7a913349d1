"""Losses, kept unread until they are due."""

import numbers
from bisect import insort
from collections.abc import Callable, Collection, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from operator import itemgetter
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._checks import optional_function
from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._distributed.shards import whole
from ignite_tb_ext._torch.devices import Weight, as_precise, download, upload, widest_float
from ignite_tb_ext.core import RunEvents
from ignite_tb_ext.core.attachments import handlers_of
from ignite_tb_ext.engine.ranks import data_ranks
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.weighed import WeighedNetwork

# A loss and the weight of its batch. Either may be a tensor on the device.
Loss = tuple[Weight, Weight]

_MOST_UNREAD = 4096


class LossBuffer:
    """Collects each iteration's losses without reading a tensor, which would stall a GPU.

    They are what has reached `backward`: `loss`, or `<network>_loss`. Beside them stand the other
    numbers in a dict that a script's own step function returns. With an `output_transform`, or on
    an engine that trains no network, they are the numbers in `state.output`.

    Attributes:
        unread: By name: the iteration, the size given to `collect`, and the loss with its weight.
        with_others: Whether to collect those other numbers.

    Notes:
        - On a GPU, each unread loss takes 512 bytes, and there are at most 4,096.

    Examples:
        >>> buffer = LossBuffer()
        >>> _ = trainer.add_event_handler(Events.ITERATION_COMPLETED, buffer.collect)
        >>> _ = trainer.run(loader)
        >>> [iteration for iteration, size, loss in buffer.take("loss")()]
        [1, 2, 3, 4]
    """

    with_others = True

    def __init__(
        self, output_transform: Callable[[Any], Any] | None = None, ranks: Group | None = None
    ) -> None:
        example = "lambda output: output['loss']"
        self.output_transform = optional_function("output_transform", output_transform, example)
        self.unread: dict[str, list[tuple[int, int, Loss]]] = {}
        self._ranks = ranks  # by default all whose batches differ

    def collect(self, engine: Engine, size: int = 1) -> Collection[str]:
        """Add the losses of the iteration that has just been computed. Returns their names."""
        losses, iteration = (
            losses_of(engine, self.output_transform, with_others=self.with_others),
            engine.state.iteration,
        )
        self._ranks = self._ranks or data_ranks(engine)
        for name, loss in losses.items():
            self.unread.setdefault(name, []).append((iteration, size, loss))
        return losses

    def is_full(self, name: str) -> bool:
        """Whether to take this loss now, due or not, to bound the memory."""
        return len(self.unread.get(name, ())) >= _MOST_UNREAD

    def align(self) -> bool:
        """Give all ranks the same names and iterations, since a step may return some only at times.

        Every rank must call this. Returns whether there are several.
        """
        ranks = (self._ranks or Group.world()).present()
        if ranks.size > 1:
            own = {(name, row[0]) for name, rows in self.unread.items() for row in rows}
            for name, iteration in set(ranks.union(own)) - own:
                insort(self.unread.setdefault(name, []), (iteration, 1, (0, 0)), key=itemgetter(0))
            self.unread = dict(
                sorted(self.unread.items(), key=lambda item: (item[0] != "loss", item[0]))
            )
        return ranks.size > 1

    def take(self, name: str, leave: int = 0) -> Callable[[], list[tuple[int, int, float | None]]]:
        """Take a loss's values out, all but the last `leave`. Every rank must call this.

        Returns the function that reads them, on any thread, as `(iteration, size, loss)`. The loss
        is the weighted mean over the data-parallel ranks, or None if they had nothing to count.
        """
        rows = self.unread.get(name, [])
        taken, self.unread[name] = rows[: len(rows) - leave], rows[len(rows) - leave :]
        if not taken:
            return list
        iterations, sizes, losses = zip(*taken, strict=True)
        ranks = (self._ranks or Group.world()).present()
        stacked = _over_ranks(ranks, name, *zip(*losses, strict=True))

        def read() -> list[tuple[int, int, float | None]]:
            values, weights = (x.tolist() if isinstance(x, Tensor) else x for x in stacked())
            counted = [
                float(v) if weight else None for v, weight in zip(values, weights, strict=True)
            ]
            return list(zip(iterations, sizes, counted, strict=True))

        return read

    def as_numbers(self, name: str) -> list[tuple[int, int, Loss]]:
        """This rank's part of `unread`, for a checkpoint. This reads, but takes nothing out."""
        rows = self.unread.get(name, [])
        return [(at, size, (float(loss), float(weight))) for at, size, (loss, weight) in rows]


def losses_of(
    engine: Engine, transform: Callable[[Any], Any] | None = None, *, with_others: bool = True
) -> dict[str, Loss]:
    """This rank's, of the iteration that has just been computed.

    `with_others` adds the other numbers that a script's own step function has returned.
    """
    if transform is not None:
        return _unweighted(numbers_in_output(transform(engine.state.output)))
    networks, iteration = handlers_of(engine, WeighedNetwork), engine.state.iteration
    losses: dict[str, Loss] = {}
    for network in networks:
        step = network.step_with_loss
        if step is not None and step.iteration == iteration and step.loss is not None:
            losses[loss_name(network.name)] = step.loss, step.weight if step.weighted else 1
    if handlers_of(engine, Stepper) or engine.last_event_name == RunEvents.TRAINED_IN_HANDLER:
        return losses
    output = engine.state.output
    if not networks:
        return _unweighted(numbers_in_output(output))
    # A script that accumulates by itself gives `backward` only a fraction of its loss.
    is_fraction, known = networks[0].accumulates_itself, set(losses)
    for network in networks if is_fraction else ():
        if (name := loss_name(network.name)) in losses and network.fraction > 1:
            losses[name] = losses[name][0] * network.fraction, losses[name][1]
        else:  # it may be divided in a way that is not known, so what the step returns is better
            known.discard(name)
    # Gradients may be set by hand, so that nothing reaches `backward`.
    is_unseen = not losses and networks[0].updated_at == iteration
    if (
        is_fraction
        or is_unseen
        or (with_others and (len(networks) > 1 or isinstance(output, Mapping)))
    ):
        with suppress(TypeError):
            others = _unweighted(numbers_in_output(output, known))
            return losses | others
    return losses


def _unweighted(numbers: dict[str, Weight]) -> dict[str, Loss]:
    return {name: (value, 1) for name, value in numbers.items() if name != "epoch"}


def weighted_means(
    ranks: Group, losses: Sequence[Sequence[tuple[Weight, Weight | None]]]
) -> Callable[[], list[float | None]]:
    """Each sequence's weighted mean over all these ranks, which must all call this.

    One whose weights are None is summed. Returns the function that reads them, on any thread. One
    with nothing to count is None.
    """
    are_sums = [pairs[0][1] is None for pairs in losses]
    column, weights = zip(*((v, 1 if w is None else w) for v, w in chain(*losses)), strict=True)
    values = torch.as_tensor(as_precise(_as_vector(column)))
    counts = upload(_as_vector(weights).to(values.dtype), values.device)
    both = torch.stack([torch.where(counts > 0, values * counts, 0), counts])
    sums = torch.stack([part.sum(1) for part in both.split(list(map(len, losses)), dim=1)])
    read = download(ranks.sum(sums))
    return lambda: [
        total if is_sum else total / count if count else None
        for is_sum, (total, count) in zip(are_sums, read().tolist(), strict=True)
    ]


def loss_name(network: str) -> str:
    return "loss" if network == "model" else f"{network}_loss"


def _over_ranks(
    ranks: Group, name: str, column: tuple[Weight, ...], weights: tuple[Weight, ...]
) -> Callable[[], Sequence[Any]]:
    if not ranks.axes and set(map(type, weights)) <= {int, float}:
        read = [x.tolist() if isinstance(x, Tensor) and x.is_cpu else x for x in column]
        if set(map(type, read)) <= {int, float}:
            return lambda: (read, weights)
        return download([_as_vector(column), weights])
    values = torch.as_tensor(as_precise(_as_vector(column)))
    counts = upload(_as_vector(weights).to(values.dtype), values.device)
    if ranks.size > 1:
        totals, counts = ranks.sum(torch.stack([values * counts, counts]), of=name)
        values = totals / counts
    return download([values, counts])


def _as_vector(column: tuple[Weight, ...]) -> Tensor:
    tensors = [value for value in column if isinstance(value, Tensor)]
    if len(tensors) == len(column):
        with suppress(RuntimeError):  # raised if they are on different devices
            return torch.stack(tensors)
    if not tensors:
        return torch.tensor(column, dtype=torch.float64)
    device = tensors[-1].device
    # Mixed after a resume, or where a step function makes up a loss for an empty batch.
    wide = widest_float(device)
    return torch.stack([upload(torch.as_tensor(value, dtype=wide), device) for value in column])


def numbers_in_output(output: Any, leave_out: Collection[str] = ()) -> dict[str, Weight]:
    # MONAI splits its output into a dict for each sample, and repeats the batch's loss in each.
    first = output[0] if isinstance(output, list) and output else None
    if isinstance(first, Mapping) and "loss" in first:
        output = first["loss"]
    named = output if isinstance(output, Mapping) else {"loss": output}
    found: dict[str, Weight] = {}
    for name, value in named.items():
        if name in leave_out:
            continue
        if isinstance(value, Tensor) and value.numel() == 1:
            value = whole(value.detach()).clone()  # the step may write its next loss there
            found[str(name)] = value.reshape(()) if value.ndim else value
        elif isinstance(value, numbers.Real) or (isinstance(value, np.ndarray) and not value.ndim):
            found[str(name)] = float(value)
    if not found and output is not None:
        raise TypeError(
            f"state.output is a {type(output).__name__} that is no loss, nor a dict with one. Pass "
            "output_transform=lambda output: ... to pick the loss out."
        )
    return found
