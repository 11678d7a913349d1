"""The training data: their order, their variety, and their scale."""

import math
from collections.abc import Iterator
from itertools import groupby

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler

from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.modules import is_normalisation
from ignite_tb_ext.doctor.digest import Digest
from ignite_tb_ext.doctor.recording import REGRESSION_LOSSES
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.doctor.watched_step import CannotRunError


@rule("not_shuffled", "data")
def sorted_by_class(signals: Signals) -> Iterator[Finding]:
    digest = _training(signals)
    if not digest.may_be_sorted:
        return
    runs = [(label, len(list(run))) for label, run in groupby(digest.labels)]
    # Long runs of one class are imbalance, and short ones a sampler that draws a few of each.
    least = max(12, len(digest.hashes) / digest.batches / 2)
    long = [label for label, length in runs if length >= least]
    if len(set(long)) > 1 and len(long) >= len(runs) - 2:
        yield Finding.of(
            "data",
            f"The first {len(digest.labels)} samples came sorted by class, in {len(runs)} runs, so "
            "the model forgets each class as the next one comes.",
            "Pass shuffle=True to the DataLoader.",
        )


@rule("not_shuffled", "examination")
def same_order(signals: Signals) -> Iterator[Finding]:
    if signals.engine.state.epoch < 2:
        return
    sampler = sampler_of(signals.loader, DistributedSampler)
    if sampler is not None and sampler.shuffle and not sampler.epoch:
        yield Finding.of(
            "data",
            "The DistributedSampler is still at epoch 0, so each epoch has the same batches.",
            "Call sampler.set_epoch(engine.state.epoch - 1) at EPOCH_STARTED.",
        )


@rule("repeated_samples", "data")
def repeated_samples(signals: Signals) -> Iterator[Finding]:
    digest = _training(signals)
    count, different = len(digest.hashes), len(set(digest.hashes))
    is_one_batch = digest.is_continuous and different <= count / digest.batches
    if digest.batches >= 8 and (different == 1 or is_one_batch):
        yield Finding.of(
            "data",
            f"The epoch's first {count} samples have only {different} different inputs.",
            "See that __getitem__ uses its index, and that nothing seeds or restarts the loader.",
            # A list of one batch is a usual way to try a model out.
            harmless=isinstance(signals.loader, list | tuple),
        )


@rule("constant_targets", "examination")
def constant_targets(signals: Signals) -> Iterator[Finding]:
    digest = _training(signals)
    is_whole = digest.batches >= (signals.epoch_length or math.inf) and len(digest.hashes) >= 64
    if is_whole and len(digest.target_values) == 1 and isinstance(signals.loader, DataLoader):
        values = f" {digest.labels[0]}" if digest.labels else ""
        yield Finding.of(
            "data",
            f"Every sample of the first epoch has the same target{values}.",
            "Look for a division or a cast to integers that has flattened them.",
            harmless=not signals.memory.constant_targets,
        )


@rule("constant_targets", "step")
def note_targets(signals: Signals) -> None:
    """A GAN's data may have dummy labels, which its loss never sees."""
    for _, _, target in signals.loss_calls if len(signals.loss_calls) == 1 else ():
        if target.values is not None and bool((target.values == target.values.flatten()[0]).all()):
            signals.memory.constant_targets = True


@rule("target_in_inputs", "data")
def target_in_inputs(signals: Signals) -> Iterator[Finding]:
    digest = _training(signals)
    if digest.features is None or digest.targets is None or digest.targets.shape[1] != 1:
        return
    columns = torch.cat([digest.targets, digest.features], 1).double()
    if len(set(digest.hashes)) >= 64 and digest.features.shape[1] > 1 and digest.dimensions <= 3:
        columns = F.normalize(columns - columns.mean(0), dim=0)
        likeness = (columns[:, 0] @ columns[:, 1:]).abs().nan_to_num()
        if float(likeness.max()) > 1 - 1e-6:
            yield Finding.of(
                "data",
                "One of the input's values is the target itself, so the model need only copy it.",
                "Take that column out of the features, or end a forecast's window a step sooner.",
            )


@rule("labels_unrelated", "step")
def flipped_apart(signals: Signals) -> Iterator[Finding]:
    """Whether the output for some pictures fits their masks' mirror images, and for others not."""
    for call, output, target in signals.loss_calls:
        if output.values is None or target.values is None or len(output.shape) != 4:
            continue
        maps = output.values.argmax(1) if len(target.shape) == 3 else output.values
        if maps.numel() != target.values.numel() or len(maps) < 8:
            continue
        masks = target.values.reshape(maps.shape)
        for axis in (-1, -2):
            own, mirrored = (_likeness(maps, mask) for mask in (masks, masks.flip(axis)))
            gains = (1 - own).clamp(min=0.02) / (1 - mirrored).clamp(min=0.02)
            shares = [
                float(((g > 3) & (fit > 0.7)).float().mean())
                for g, fit in ((gains, mirrored), (1 / gains, own))
            ]
            if min(shares) * len(maps) >= max(3, len(maps) / 10):
                yield Finding.of(
                    "data",
                    f"For {shares[0]:.0%} of a batch the output fits the target's mirror image.",
                    "Draw each random flip, crop or turn once, and apply it to both.",
                    call.line,
                )
                return


def _likeness(maps: Tensor, masks: Tensor) -> Tensor:
    rows = (tensor.flatten(1).float() for tensor in (maps, masks))
    return F.cosine_similarity(*(row - row.mean(1, keepdim=True) for row in rows))  # type: ignore[arg-type]


@rule("data_scale", "step")
def input_scale(signals: Signals) -> Iterator[Finding]:
    for _, forward in signals.forwards():
        layer, x = forward.first_input or (None, None)
        if layer is None or x is None or not x.is_floating_point() or is_normalisation(layer):
            continue
        if not x.numel():
            continue
        spread, mean = torch.stack(torch.std_mean(x.float(), correction=0)).tolist()
        size = math.hypot(spread, mean)
        is_flat = 0 < spread < 0.01 and x.numel() > 256 and abs(mean) > 20 * spread
        if not (0 < size < 4e-3 or 30 < size < math.inf or is_flat):
            continue
        modules = [call.module for call in forward.calls if call.name == "forward" and call.module]
        following = modules[modules.index(layer) + 1 :][:1] if layer in modules else []
        low, high = float(x.amin()), float(x.amax())
        fix = "Standardise each feature."
        if is_flat and size < 30:
            fix = "They hardly vary. Are the mean and the deviation those of another range?"
        elif size < 1:
            fix = "Were they divided by 255 twice? ToTensor() does it once."
        elif low >= 0 and high <= 255:
            fix = "If they are pixels, divide by 255; else standardise each feature."
        yield Finding.of(
            "input",
            f"The values that reach {signals.modules.get(layer, 'the first layer')!r} run from "
            f"{low:.3g} to {high:.3g}, and its weights were made for a size of about 1.",
            fix,
            harmless=any(map(is_normalisation, following)),
        )


@rule("data_scale", "step")
def target_scale(signals: Signals) -> Iterator[Finding]:
    for call, output, target in signals.loss_calls:
        if (
            call.name in REGRESSION_LOSSES
            and target.values is not None
            and output.values is not None
        ):
            wanted, got = (float(t.float().abs().mean()) for t in (target.values, output.values))
            if 1000 < wanted < math.inf and not wanted / 3 < got < 3 * wanted:
                yield Finding.of(
                    "data",
                    f"The targets have a size of about {wanted:.3g}, and the outputs of {got:.3g}.",
                    "Standardise the targets, and scale the predictions back.",
                    call.line,
                )


@rule("replicas_differ", "examination")
def replicas_differ(signals: Signals) -> Iterator[Finding]:
    for network in signals.live_networks:
        sums = [peer["weights"].get(network.name) for peer in signals.peers]
        if None in sums or not sums or not all(map(math.isfinite, sums)):
            continue
        if max(sums) - min(sums) > 1e-6 * max(map(abs, sums)):
            yield Finding.of(
                network.name,
                "The ranks' weights differ, so each trains a model of its own.",
                "Call the model through DistributedDataParallel, outside no_sync() before each "
                "update, and give every rank the same optimizer settings.",
                harmless=network.replicas.count == 1,
            )


@rule("same_data", "examination")
def same_data(signals: Signals) -> Iterator[Finding]:
    firsts = [peer["samples"] for peer in signals.peers]
    shares_work = any(
        n.replicas.count > 1 and not n.replicas.splits_layers for n in signals.live_networks
    )
    if (
        shares_work
        and firsts
        and len(set(firsts[0])) >= 16
        and firsts.count(firsts[0]) == len(firsts)
    ):
        yield Finding.of(
            "data",
            f"All {len(firsts)} ranks train on the same batches, so the others add nothing.",
            "Give the DataLoader a DistributedSampler.",
        )


def _training(signals: Signals) -> Digest:
    if not signals.training_data.batches:
        raise CannotRunError("the batches hold no tensors")
    return signals.training_data
