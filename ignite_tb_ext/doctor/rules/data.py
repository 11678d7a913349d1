"""The training data: their order, their variety, and their scale."""

import math
from collections import Counter
from collections.abc import Iterator
from itertools import groupby
from operator import eq
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, RandomSampler

from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.modules import is_normalisation
from ignite_tb_ext.doctor.digest import Digest, inputs_and_targets
from ignite_tb_ext.doctor.recording import LOSSES, REGRESSION_LOSSES
from ignite_tb_ext.doctor.rule import Finding, rule
from ignite_tb_ext.doctor.series import BLOCK
from ignite_tb_ext.doctor.signals import Signals


@rule("not_shuffled", "data")
def sorted_by_class(signals: Signals) -> Iterator[Finding]:
    digest = signals.training_data
    if not digest.may_be_sorted or digest.batches < 2:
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


@rule("repeated_samples", "data", "evaluation")
def repeated_samples(signals: Signals) -> Iterator[Finding]:
    digest, loader, where = _split(signals)
    if not digest.batches:
        return
    count, different = len(digest.hashes), len(set(digest.hashes))
    seen = f"The first {count} samples have only {different} different inputs."
    workers, source = getattr(loader, "num_workers", 0), getattr(loader, "dataset", None)
    if workers > 1 and isinstance(source, IterableDataset) and digest.batches >= 2 * workers:
        repeats = Counter(digest.hashes).values()
        if sum(times for times in repeats if times % workers == 0) > 0.8 * count:
            advice = (
                "Each worker goes through all of an IterableDataset: split it by get_worker_info()."
            )
            yield Finding.of(where, seen, advice)
    size = count // digest.batches
    echoes = sum(map(eq, digest.hashes, digest.hashes[size:]))  # of the batch before
    is_repeated = digest.is_continuous and (different <= size or echoes > 0.45 * count)
    if digest.batches >= 8 and (different == 1 or is_repeated):
        yield Finding.of(
            where,
            seen,
            "See that __getitem__ uses its index, that nothing seeds or restarts the loader, and "
            "that its workers do not each go through the same samples.",
            harmless=isinstance(loader, list | tuple),  # a usual way to try a model out
        )


@rule("constant_targets", "data", "evaluation")
def constant_targets(signals: Signals) -> Iterator[Finding]:
    """Sorted data begin with one class, so only all of them, or many that are shuffled, count."""
    digest, loader, where = _split(signals)
    if len(digest.target_values) != 1 or not isinstance(loader, DataLoader):
        return
    length = signals.evaluator.state.epoch_length if signals.evaluator else signals.epoch_length
    is_whole = digest.batches >= (length or math.inf)
    if len(digest.hashes) >= (64 if is_whole else 500) and (
        is_whole or sampler_of(loader, RandomSampler)
    ):
        yield Finding.of(
            where,
            f"All {len(digest.hashes)} samples so far have the same target.",
            "Look at how the labels are read and split, and for a division or a cast to integers.",
            # A GAN's or an autoencoder's data may have dummy labels, which the loss never sees.
            # Among a part of the data, a rare class may be yet to come.
            harmless=not (signals.memory.uses_targets and is_whole),
        )


@rule("constant_targets", "step", "evaluated step")
def nothing_counted(signals: Signals) -> Iterator[Finding]:
    labels = inputs_and_targets((signals.evaluator or signals.engine).state.batch)[1]
    for call in signals.named(*LOSSES):
        target = getattr(call.argument(1, "target"), "values", None)
        if target is None or labels is None or target.numel() != labels.numel():
            continue
        is_same = target.flatten().cpu() == labels.flatten().cpu()
        if not target.is_floating_point():  # a row of indices may look like one class, one-hot
            is_same &= target.numel() == len(labels) or bool(target.min() == target.max())
        is_only = len(signals.named(*LOSSES)) == 1 and signals.evaluator is None
        signals.memory.uses_targets |= is_only and bool(is_same.all())
        if len(labels) >= 8 and bool((target == call.kwargs.get("ignore_index", math.nan)).all()):
            yield Finding.of(
                "validation data" if signals.evaluator else "data",
                f"Every target of a batch is {call.name}'s ignore_index, so nothing is counted.",
                "Look at how the labels are masked, and whether truncation has cut them off.",
                call.line,
            )


@rule("constant_targets", "examination")
def no_loss(signals: Signals) -> Iterator[Finding]:
    """A hinge's loss may come to be zero, so only the run's beginning counts."""
    curve = signals.main_loss()
    first = curve.values[: 2 * BLOCK] if curve and curve.count == len(curve.values) else []
    if len(first) == 2 * BLOCK and first[:6].count(0) >= 3 and first.count(0) > BLOCK:
        yield Finding.of(
            "data",
            f"The loss was exactly 0 in {first.count(0)} of the first {len(first)} batches, so "
            "they have taught nothing.",
            "See what the loss counts, such as positives or pairs, and give each batch some: with "
            "a larger batch, a sampler or a wider margin.",
        )


@rule("target_in_inputs", "data")
def target_in_inputs(signals: Signals) -> Iterator[Finding]:
    digest = signals.training_data
    if digest.features is None or digest.targets is None or digest.targets.shape[1] != 1:
        return
    if signals.memory.watched and signals.memory.preparation[0] is None:
        return  # the model is given only a part of the inputs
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
        if len(output.shape) != 4:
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
            if min(shares) * len(maps) >= max(3, len(maps) / 5):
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
        if call.name in REGRESSION_LOSSES:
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
                "Call the DistributedDataParallel wrapper, and not its .module, outside no_sync() "
                "before each update. Give every rank the same optimizer settings.",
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


def _split(signals: Signals) -> tuple[Digest, Any, str]:
    """The digest, the loader and the name of the data that are being examined."""
    if signals.evaluator is None:
        return signals.training_data, signals.loader, "data"
    return signals.validation_data, signals.evaluator.state.dataloader, "validation data"
