"""Whether a sequence model sees what it should, and no more: found by replacing later tokens."""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor, nn

from ignite_tb_ext._torch.nested import Keys, tensors_in
from ignite_tb_ext.doctor.probe import Probe
from ignite_tb_ext.doctor.recording import CLASS_LOSSES, Call, Seen
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.rules.samples import main_input, sample_axes
from ignite_tb_ext.doctor.signals import Signals

_ATTENTION = (nn.MultiheadAttention, nn.TransformerEncoderLayer)


class _Alignment(NamedTuple):
    """A relation in which each target is the input `shift` steps later, along `axis`."""

    shift: int
    keys: Keys
    axis: int
    scored: Tensor  # of the targets that count, with the steps first
    call: Call


@rule("sees_future", "probe")
def sees_future(signals: Signals) -> Iterator[Finding]:
    for network, probe in signals.probes():
        found = _alignment(signals, probe)
        if found and found.shift > 0 and _sees_later_steps(probe, found):
            yield Finding.of(
                network.name,
                "It is trained to predict a later step of its input, and its output changes when "
                "the later steps are replaced: it can read the answer.",
                "Give attention a causal mask (True or -inf above the diagonal), pad convolutions "
                "on the left only, and use no bidirectional layer.",
                probe.forward.line,
            )


@rule("labels_not_shifted", "probe")
def labels_not_shifted(signals: Signals) -> Iterator[Finding]:
    for network, probe in signals.probes():
        found = _alignment(signals, probe)
        if not found or found.shift == 1 or probe.inputs[found.keys].is_floating_point():
            continue
        # An autoencoder has its input as its target too, but is not causal.
        if _sees_later_steps(probe, found) is not False:
            continue
        if found.shift == 2:
            seen = "Each target is two tokens ahead of its input, so the labels are shifted twice."
            fix = "Shift them once. Hugging Face's models do it inside: pass labels=input_ids."
            yield Finding.of(network.name, seen, fix, found.call.line)
        elif _sees_later_steps(probe, found, own=True):
            seen = (
                "Each target is the token that the model has just been given, so it learns to copy."
            )
            fix = "Shift the labels: give it tokens[:, :-1], and predict tokens[:, 1:]."
            yield Finding.of(network.name, seen, fix, found.call.line)


@rule("first_step_only", "probe")
def first_step_only(signals: Signals) -> Iterator[Finding]:
    for network, probe in signals.probes():
        keys, axes = main_input(probe), sample_axes(signals, probe)
        picks = [c for c in probe.forward.calls if _picks_first_step(c) and signals.trains_on(c)]
        if keys is None or not picks or probe.output is None:
            continue
        x = probe.inputs[keys].detach()
        steps = 1 - axes[0] if axes else 1
        if x.ndim > 3 or x.shape[steps] < 3 or (x.ndim == 2 and x.is_floating_point()):
            continue
        changed = _replaced(x, steps, 1)
        is_other = not torch.equal(changed, x)
        if is_other and torch.equal(probe.output_for({keys: changed}), probe.output):
            yield Finding.of(
                signals.where(picks[-1], network.name),
                f"The output stays the same when all but the first of the {x.shape[steps]} steps "
                "of the input are replaced.",
                "Read the last step's output, or pool over the steps.",
                picks[-1].line,
            )


@rule("order_ignored", "probe")
def order_ignored(signals: Signals) -> Iterator[Finding]:
    for network, probe in signals.probes():
        found = _tokens(signals, probe, _ATTENTION)
        if found is None or found.rows.shape[1] < 4 or len(probe.inputs) > 2:
            continue
        # Not the first token, which may be the one that is read, nor the last: padding.
        order = torch.arange(found.rows.shape[1], device=found.rows.device)
        order[1:3] = order[1:3].flip(0)
        swapped = probe.inputs[found.keys].index_select(1 - found.axis, order)
        differs = float((found.rows[:, 1] != found.rows[:, 2]).float().mean()) > 0.5
        change = (probe.output_for({found.keys: swapped}) - probe.output_for({})).abs().amax()
        if differs and not probe.forward.autocast and float(change) < probe.tolerance / 20:
            yield Finding.of(
                network.name,
                "The output stays the same when two tokens change places: attention by itself "
                "knows no order.",
                "Unless the tokens are a set, add a positional encoding to the embeddings.",
                probe.forward.line,
            )


@rule("padding_not_masked", "probe")
def padding_in_loss(signals: Signals) -> Iterator[Finding]:
    for call, _, target in signals.loss_calls:
        is_plain = call.kwargs.get("reduction") != "none" and call.kwargs.get("weight") is None
        if call.name not in CLASS_LOSSES or not is_plain or target.dtype.is_floating_point:
            continue
        for rows in _as_sequences(signals, target):
            filler, share = _padding(rows)
            if share > 0.3 and filler != call.kwargs.get("ignore_index", -100):
                yield Finding.of(
                    signals.where(call),
                    f"{share:.0%} of the targets are the padding {filler}, and {call.name} counts "
                    "them: the loss is mostly that of predicting padding.",
                    f"Pass ignore_index={filler}, or set those labels to -100.",
                    call.line,
                )
                return


@rule("padding_not_masked", "probe")
def padding_not_masked(signals: Signals) -> Iterator[Finding]:
    """Find padding that counts, by changing its embedding.

    Other shapes could send an index out of range.
    """
    for network, probe in signals.probes():
        found = _tokens(signals, probe, (nn.RNNBase, *_ATTENTION))
        filler, share = (0, 0.0) if found is None else _padding(found.rows.cpu())
        if found is None or share < 0.25 or not 0 <= filler < len(found.embedding.weight):
            continue
        weight = found.embedding.weight.detach().clone()
        weight[filler] = weight[filler - 1] - weight[filler - 2]
        names: dict[Tensor, str] = {p: name for name, p in probe.forward.model.named_parameters()}
        if bool(probe.moved_by({names[found.embedding.weight]: weight}).any()):
            yield Finding.of(
                network.name,
                f"{share:.0%} of the tokens are the padding {filler}, and it moves the output.",
                "Give attention a padding mask that is True where the padding is, and pool over "
                "the real tokens; for a recurrent layer, pack the sequences or read each at its "
                "own last step.",
                probe.forward.line,
            )


class _Tokens(NamedTuple):
    keys: Keys
    axis: int  # of the samples
    rows: Tensor  # one for each sample
    embedding: nn.Embedding


def _tokens(signals: Signals, probe: Probe, layers: tuple[type, ...]) -> _Tokens | None:
    """The input, if it is tokens, and the model has such layers and gives one row for a sample."""
    keys, output, calls = main_input(probe), probe.output, probe.forward.calls
    if keys is None or output is None or probe.inputs[keys].is_floating_point():
        return None
    x = probe.inputs[keys]
    if output.shape in (x.shape, x.shape[::-1]):  # a score for each token, and so for the padding
        return None
    axes = [axis for axis in sample_axes(signals, probe) if x.shape[axis] == len(output)]
    lookups = (
        c.module
        for c in calls
        if c.name == "forward"
        and c.args
        and getattr(c.args[0], "shape", None) in (x.shape, x.shape[::-1])
    )
    embedding = next((module for module in lookups if isinstance(module, nn.Embedding)), None)
    has_layer = any(isinstance(c.module, layers) or c.name.startswith("scaled_dot") for c in calls)
    # A table's columns get offsets into one embedding.
    has_offsets = any(
        c.name == "add"
        and getattr(c.args[0], "dtype", None) == x.dtype
        and c.args[0].shape == x.shape
        for c in calls
    )
    if (
        x.ndim != 2
        or output.ndim > 2
        or not axes
        or embedding is None
        or not has_layer
        or has_offsets
    ):
        return None
    return _Tokens(keys, axes[0], x.movedim(axes[0], 0), embedding)


def _padding(rows: Tensor) -> tuple[int, float]:
    """The value that fills rows of several lengths up and is nowhere else, and its share; or 0."""
    filler = int(rows[:, -1].mode().values)
    is_filler = rows == filler
    lengths = (~is_filler).sum(1)
    is_tail = torch.equal(is_filler, torch.arange(rows.shape[1]) >= lengths[:, None])
    is_padding = is_tail and len(lengths.unique()) > 2 and len(rows.unique()) > 2
    return filler, float(is_filler.float().mean()) * is_padding


def _as_sequences(signals: Signals, target: Seen) -> Iterator[Tensor]:
    """The ways in which targets, which may have been flattened, make one row for each sample."""
    size = getattr(signals.loader, "batch_size", None) or 0
    shapes = [t.shape for t in tensors_in(signals.engine.state.batch) if t.ndim >= 2]
    total = target.values.numel() if len(target.shape) <= 2 else 0
    if any(total in shape[:2] for shape in shapes):  # one label for each sample is no sequence
        return
    for count in {size, *(length for shape in shapes if len(shape) == 2 for length in shape)} - {0}:
        if total % count == 0 and total > 3 * count:
            yield target.values.cpu().reshape(count, -1)
            yield target.values.cpu().reshape(-1, count).T


def _alignment(signals: Signals, probe: Probe) -> _Alignment | None:
    """The alignment of the one target with an input: that with a shift of 1, or else any."""
    if len(signals.loss_calls) != 1 or probe.output is None:  # a second may look backward
        return None
    call, scores, target = signals.loss_calls[0]
    # If the first output is left out, each is compared with its own input, as in an autoencoder.
    total = float(scores.values.float().sum())
    outputs = (x.detach().float() for x in tensors_in(probe.forward.output) if x.ndim == 3)
    if any(
        math.isclose(total, rest.sum(), rel_tol=1e-5) for x in outputs for rest in (x[1:], x[:, 1:])
    ):
        return None
    found = [
        _Alignment(shift, keys, axis, scored, call)
        for keys, x in probe.inputs.items()
        if x.dtype == target.dtype and x.ndim in (2, 3) and "label" not in str(keys)
        for axis in (1, 0)
        for shift, scored in _shifts(
            x.detach(), target.values, axis, call.kwargs.get("ignore_index")
        )
    ]
    return min(found, key=lambda alignment: alignment.shift != 1, default=None)


def _shifts(
    x: Tensor, target: Tensor, axis: int, ignored: int | None
) -> Iterator[tuple[int, Tensor]]:
    steps = x.shape[axis]
    for length in (steps, steps - 1) if steps > 4 and x.device == target.device else ():
        shape = [length if at == axis else size for at, size in enumerate(x.shape)]
        if target.numel() != math.prod(shape):
            continue
        wanted, given = target.reshape(shape).movedim(axis, 0), x.movedim(axis, 0)
        scored = torch.ones_like(wanted, dtype=torch.bool) if ignored is None else wanted != ignored
        # Not by a commonest value, such as padding, which matches at any shift.
        telling = scored & (wanted != wanted.flatten().cpu().mode().values.item())
        for shift in (0, 1, 2):
            count = min(length, steps - shift)
            agrees = (wanted[:count] == given[shift : shift + count]) & telling[:count]
            # Bar one step in each row, where an end token may have been cut off the input.
            total, hits = int(telling[:count].sum()), int(agrees.sum())
            if total >= 16 and hits >= max(total - given[0].numel() * (shift > 0), 0.8 * total):
                yield shift, scored.reshape(length, len(scored[0]), -1).any(2)
                return


def _sees_later_steps(probe: Probe, found: _Alignment, *, own: bool = False) -> bool | None:
    """Whether scored outputs before a cut move with the inputs after it; with `own`, that at it."""
    x, output, axis = probe.inputs[found.keys].detach(), probe.output, found.axis
    assert output is not None
    rows, places = x.shape[:2], found.scored.nonzero()[:, 0]
    cut = min(int(places.float().median()) + 1, x.shape[axis] - 1)
    twins = [k for k, other in probe.inputs.items() if other is probe.inputs[found.keys]]
    twins = [k for k in twins if "label" not in str(k) and found.shift == 0] or [found.keys]
    # One sample has no others, but all its steps are known to have one vocabulary.
    changed = _replaced(x, axis, cut) if x.shape[1 - axis] > 1 else _reversed(x, axis, cut)
    moved = probe.moved(dict.fromkeys(twins, changed))
    if output.shape[:2] == rows or len(output) == math.prod(rows):
        moved = moved.reshape(*rows, -1).any(2)
    elif output.ndim == 3 and (len(output), output.shape[2]) == rows:
        moved = moved.any(1)
    else:
        return None
    moved = moved.movedim(axis, 0)
    if not bool(moved.any()):
        return None
    return bool(moved[cut].any() if own else (moved[:cut] & found.scored[:cut]).any())


def _replaced(x: Tensor, axis: int, start: int) -> Tensor:
    """The tensor with other samples' values from `start` on.

    Any others might be out of range as indices.
    """
    changed, count = x.clone(), x.shape[axis] - start
    changed.narrow(axis, start, count).copy_(x.roll(1, 1 - axis).narrow(axis, start, count))
    return changed


def _reversed(x: Tensor, axis: int, start: int) -> Tensor:
    before, after = x.tensor_split([start], axis)
    return torch.cat([before, after.flip(axis)], axis)


def _picks_first_step(call: Call) -> bool:
    if call.name != "__getitem__" or len(getattr(call.args[0], "shape", ())) != 3:
        return False
    index = call.args[1] if type(call.args[1]) is tuple else call.args[1:]
    return any(type(item) is int and item == 0 for item in index[:2])
