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
from ignite_tb_ext._torch.recording import REGRESSION_LOSSES
from ignite_tb_ext.observe.doctor.digest import Digest
from ignite_tb_ext.observe.doctor.evidence import CannotRunError, Check, Evidence, Sign


def sorted_by_class(evidence: Evidence) -> Iterator[Sign]:
    digest = _training(evidence)
    if not digest.may_be_sorted:
        return
    runs = [(label, len(list(run))) for label, run in groupby(digest.labels)]
    # Long runs of one class are imbalance, and short ones a sampler that draws a few of each.
    least = max(12, len(digest.hashes) / digest.batches / 2)
    long = [label for label, length in runs if length >= least]
    if len(set(long)) > 1 and len(long) >= len(runs) - 2:
        yield Sign(
            "data",
            f"The first {len(digest.labels)} samples came sorted by class, in {len(runs)} runs, so "
            "the model forgets each class as the next one comes.",
            "Pass shuffle=True to the DataLoader.",
        )


def same_order(evidence: Evidence) -> Iterator[Sign]:
    if evidence.engine.state.epoch < 2:
        return
    sampler = sampler_of(evidence.loader, DistributedSampler)
    if sampler is not None and sampler.shuffle and not sampler.epoch:
        yield Sign(
            "data",
            "The DistributedSampler is still at epoch 0, so each epoch has the same batches.",
            "Call sampler.set_epoch(engine.state.epoch - 1) at EPOCH_STARTED.",
        )


def repeated_samples(evidence: Evidence) -> Iterator[Sign]:
    digest = _training(evidence)
    count, different = len(digest.hashes), len(set(digest.hashes))
    is_one_batch = digest.is_continuous and different <= count / digest.batches
    if digest.batches >= 8 and (different == 1 or is_one_batch):
        yield Sign(
            "data",
            f"The epoch's first {count} samples have only {different} different inputs.",
            "See that __getitem__ uses its index, and that nothing seeds or restarts the loader.",
            # A list of one batch is a usual way to try a model out.
            harmless=isinstance(evidence.loader, list | tuple),
        )


def constant_targets(evidence: Evidence) -> Iterator[Sign]:
    digest = _training(evidence)
    is_whole = digest.batches >= (evidence.epoch_length or math.inf) and len(digest.hashes) >= 64
    if is_whole and len(digest.target_values) == 1 and isinstance(evidence.loader, DataLoader):
        values = f" {digest.labels[0]}" if digest.labels else ""
        yield Sign(
            "data",
            f"Every sample of the first epoch has the same target{values}.",
            "Look for a division or a cast to integers that has flattened them.",
            harmless="constant targets" not in evidence.memory,
        )


def note_targets(evidence: Evidence) -> Iterator[Sign]:
    """A GAN's data may have dummy labels, which its loss never sees."""
    for _, _, target in evidence.losses if len(evidence.losses) == 1 else ():
        if target.values is not None and bool((target.values == target.values.flatten()[0]).all()):
            evidence.memory["constant targets"] = True
    return iter(())


def target_in_inputs(evidence: Evidence) -> Iterator[Sign]:
    digest = _training(evidence)
    if digest.features is None or digest.targets is None or digest.targets.shape[1] != 1:
        return
    columns = torch.cat([digest.targets, digest.features], 1).double()
    if len(set(digest.hashes)) >= 64 and digest.features.shape[1] > 1 and digest.dimensions <= 3:
        columns = F.normalize(columns - columns.mean(0), dim=0)
        likeness = (columns[:, 0] @ columns[:, 1:]).abs().nan_to_num()
        if float(likeness.max()) > 1 - 1e-6:
            yield Sign(
                "data",
                "One of the input's values is the target itself, so the model need only copy it.",
                "Take that column out of the features, or end a forecast's window a step sooner.",
            )


def flipped_apart(evidence: Evidence) -> Iterator[Sign]:
    """Whether the output for some pictures fits their masks' mirror images, and for others not."""
    for call, output, target in evidence.losses:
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
                yield Sign(
                    "data",
                    f"For {shares[0]:.0%} of a batch the output fits the target's mirror image.",
                    "Draw each random flip, crop or turn once, and apply it to both.",
                    call.line,
                )
                return


def _likeness(maps: Tensor, masks: Tensor) -> Tensor:
    rows = (tensor.flatten(1).float() for tensor in (maps, masks))
    return F.cosine_similarity(*(row - row.mean(1, keepdim=True) for row in rows))  # type: ignore[arg-type]


def input_scale(evidence: Evidence) -> Iterator[Sign]:
    for _, forward in evidence.forwards():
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
        yield Sign(
            "input",
            f"The values that reach {evidence.modules.get(layer, 'the first layer')!r} run from "
            f"{low:.3g} to {high:.3g}, and its weights were made for a size of about 1.",
            fix,
            harmless=any(map(is_normalisation, following)),
        )


def target_scale(evidence: Evidence) -> Iterator[Sign]:
    for call, output, target in evidence.losses:
        if (
            call.name in REGRESSION_LOSSES
            and target.values is not None
            and output.values is not None
        ):
            wanted, got = (float(t.float().abs().mean()) for t in (target.values, output.values))
            if 1000 < wanted < math.inf and not wanted / 3 < got < 3 * wanted:
                yield Sign(
                    "data",
                    f"The targets have a size of about {wanted:.3g}, and the outputs of {got:.3g}.",
                    "Standardise the targets, and scale the predictions back.",
                    call.line,
                )


def replicas_differ(evidence: Evidence) -> Iterator[Sign]:
    for network in evidence.networks:
        sums = [peer["weights"].get(network.name) for peer in evidence.peers]
        if None in sums or not sums or not all(map(math.isfinite, sums)):
            continue
        if max(sums) - min(sums) > 1e-6 * max(map(abs, sums)):
            yield Sign(
                network.name,
                "The ranks' weights differ, so each trains a model of its own.",
                "Call the model through DistributedDataParallel, outside no_sync() before each "
                "update, and give every rank the same optimizer settings.",
                harmless=network.replicas.count == 1,
            )


def same_data(evidence: Evidence) -> Iterator[Sign]:
    firsts = [peer["samples"] for peer in evidence.peers]
    shares_work = any(
        n.replicas.count > 1 and not n.replicas.splits_layers for n in evidence.networks
    )
    if (
        shares_work
        and firsts
        and len(set(firsts[0])) >= 16
        and firsts.count(firsts[0]) == len(firsts)
    ):
        yield Sign(
            "data",
            f"All {len(firsts)} ranks train on the same batches, so the others add nothing.",
            "Give the DataLoader a DistributedSampler.",
        )


def _training(evidence: Evidence) -> Digest:
    if not evidence.training.batches:
        raise CannotRunError("the batches hold no tensors")
    return evidence.training


CHECKS = (
    Check("not_shuffled", "data", sorted_by_class),
    Check("not_shuffled", "examination", same_order),
    Check("repeated_samples", "data", repeated_samples),
    Check("target_in_inputs", "data", target_in_inputs),
    Check("labels_unrelated", "step", flipped_apart),
    Check("constant_targets", "step", note_targets),
    Check("constant_targets", "examination", constant_targets),
    Check("data_scale", "step", input_scale),
    Check("data_scale", "step", target_scale),
    Check("replicas_differ", "examination", replicas_differ),
    Check("same_data", "examination", same_data),
)
