"""A model's outputs for some data."""

import inspect
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from itertools import pairwise, starmap
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import PackedSequence
from torch.utils.data import Dataset, DistributedSampler, IterableDataset

from ignite_tb_ext._checks import checked_module, checked_path
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.groups import Group, rank
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._torch.batches import Device, call_model, inputs_and_target, to_device
from ignite_tb_ext._torch.loaders import sampler_of
from ignite_tb_ext._torch.modules import device_of, time_first_layers, unwrap
from ignite_tb_ext._torch.nested import is_graph, is_packed, map_leaves, map_tensors, tensors_in
from ignite_tb_ext._torch.outputs import without_cache
from ignite_tb_ext._torch.samples import batch_size, is_list_of_samples
from ignite_tb_ext.analysis.columns import Items, join_batches, parts_by_keys, with_parts
from ignite_tb_ext.analysis.dry_run import inference


def predict(
    model: nn.Module,
    data: Any,
    device: Device = None,
    *,
    with_targets: bool = False,
    out: str | os.PathLike[str] | None = None,
    grad: bool = False,
    prepare_batch: Callable[..., tuple[Any, Any]] | None = None,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    model_transform: Callable[[Any], Any] | None = None,
    pass_targets: bool = False,
) -> Any:
    """Run `model` over `data` in eval mode, and join its outputs on the CPU.

    A recurrent model's `reset()` is called first. Afterwards its hidden state, every module's
    mode and the RNG state are as before. Over a `DistributedSampler`, every rank must call
    this, and gets the outputs of all.

    Args:
        model: The network.
        data: One batch, or a loader or any other iterable of batches. A batch is `x`, `(x, y)` or
            `(x1, …, xn, y)`; or `(x1, …, xn)`, for a model that cannot do with fewer inputs; or a
            dict, whose `"labels"` are the target.
        device: Where to move batches. By default, where the model is.
        with_targets: Return `(outputs, targets)`.
        out: A `.npy` file to stream to, in constant memory. Targets and the parts of a tuple or
            dict go beside it: `scores.targets.npy`, `scores.0.npy`. Only rank 0 writes.
        grad: Whether autograd is on, for a model that differentiates in order to predict.
        prepare_batch: `(batch, device, non_blocking) -> (x, y)`, for batches of another form.
        model_fn: `(model, x) -> output`: a prediction function of your own, such as a forecast.
        model_transform: `output -> what to keep`, such as probabilities. By default all is kept,
            apart from a language model's cache.
        pass_targets: Call `model(*batch)`, for a model that needs the target too.

    Returns:
        What the model returns (a tensor, or tuples and dicts of them), joined along the first
        dimension. Lists with an item for each sample, such as a detector's, become one list. With
        `out`, memory-mapped arrays in place of tensors; None on other ranks.

    Notes:
        - It joins batches along their first dimension, so sequences must be padded to one length,
          and an output with time first needs a `model_transform` that transposes it. It keeps the
          whole output, so the result for a transformers model has `.logits`.
        - `out` also works for data of unknown length, and a file appears only when it is complete.
          The parts of a dict go to `logits.<key>.npy`, and bf16 is stored as fp32.
        - Over a `DistributedSampler`, the outputs come without the sampler's repeats, and in the
          dataset's order if it does not shuffle. With any other data, the ranks do not communicate.

    Examples:
        >>> logits, targets = predict(model, loader, with_targets=True)
        >>> logits.shape, targets.shape
        (torch.Size([32, 3]), torch.Size([32]))
        >>> predict(model, loader, out="logits.npy").shape
        (32, 3)
    """
    replicas = Replicas(wrapped := checked_module("model", model))
    ranks = replicas.data if replicas.everyone.size > 1 else Group.world()
    if any(isinstance(module, DistributedDataParallel) for module in model.modules()):
        model = unwrap(model)  # its forward pass would wait for the other ranks
    device = device_of(model) if device is None else device
    batches = [data] if _is_one_batch(model, data, with_targets) else unshared_loader(data)
    # Collation may make several samples of each, so the loader is asked only if time may be first.
    stated_size = getattr(data, "batch_size", None) if time_first_layers(model) else None
    faults: list[str | None] = []  # of the first two batches

    def run(batch: Any) -> tuple[Any, ...]:
        if prepare_batch is None and pass_targets:
            x, y = inputs_and_target(to_device(batch, device), pass_targets=True)
        elif prepare_batch is None:
            may_lack_target = model_fn is call_model and not with_targets
            x, y = _split(model, to_device(batch, device), may_lack_target)
        else:
            x, y = prepare_batch(batch, device=device, non_blocking=False)
            x = inputs_and_target((x, y), pass_targets=True)[0] if pass_targets else x
        if with_targets and y is None:
            raise ValueError(
                "with_targets needs batches (x, y), and this one has no target. For any other "
                "form, pass prepare_batch=lambda batch, device, non_blocking: (x, y)."
            )
        output = model_fn(model, x)
        output = without_cache(output) if model_transform is None else model_transform(output)
        size = batch_size((x, y, output))
        if model_transform is None and len(faults) < 2:
            faults.append(_time_first(x, output, stated_size or size))
        if len(faults) == 2 and faults[0]:  # the first batch was no short last one
            raise ValueError(faults[0])
        return (_kept(output, size), _kept(y, size)) if with_targets else (_kept(output, size),)

    path = None if out is None else checked_path("out", out)
    with inference(wrapped, batches, grad=grad):
        if _is_dealt_out(ranks, batches):
            replicas.take_first_ranks_buffers()
        results = _joinable(_over_ranks(ranks, batches, map(run, batches)))
        if path is not None and rank() != 0:
            for _ in results:  # rank 0 gathers this rank's share of each batch
                pass
            return (None, None) if with_targets else None
        joined = join_batches(results, path)
    return joined if with_targets else joined[0]


def _is_one_batch(model: nn.Module, data: Any, with_targets: bool) -> bool:
    if isinstance(data, Tensor | Mapping | PackedSequence) or is_graph(data):
        return True
    is_samples = isinstance(data, Dataset) and not isinstance(data, IterableDataset)
    if is_samples or isinstance(data, np.ndarray | str) or not isinstance(data, Iterable):
        raise TypeError(
            f"data must be a batch of tensors or a loader, got {type(data).__name__}. Put a "
            "dataset in a DataLoader, and convert an array with torch.from_numpy."
        )
    if not isinstance(data, tuple | list):
        return False
    if not any(isinstance(item, Tensor) for item in data):
        is_pair = len(data) == 2 and all(map(is_list_of_samples, data))  # images, and their boxes
        return is_pair and isinstance(data[1][0], Mapping)
    # A loader gives its batch as the list [x, y], which may look like two batches of inputs.
    kinds = {(item.shape[1:], item.dtype) if isinstance(item, Tensor) else None for item in data}
    is_pair = isinstance(data, list) and len(data) == 2 and None not in kinds
    are_alike = len(kinds) == 1 or (is_pair and not _accepts(model, 2) and _differ_in_size(*data))
    if with_targets or not are_alike or len(data) == 1:
        return True
    if _accepts(model, 1) and all(starmap(_are_separate_batches, pairwise(data))):
        return False
    if isinstance(data, list) and (_accepts(model, len(data)) or _accepts(model, len(data) - 1)):
        raise ValueError(
            f"This list of {len(data)} like tensors may be one batch, or several. Pass "
            "tuple(data) for one, or iter(data) for several."
        )
    return isinstance(data, tuple)


def _differ_in_size(one: Tensor, other: Tensor) -> bool:
    """Whether they may be two batches of texts, sequences or pictures of different sizes."""
    if (one.ndim, one.dtype) != (other.ndim, other.dtype):
        return False
    features = [1, 2] if one.ndim == 3 else [1]
    return not one.is_floating_point() or any(one.shape[at] == other.shape[at] for at in features)


def _are_separate_batches(one: Tensor, other: Tensor) -> bool:
    """Whether they differ in length, or one goes on where the other ends, as after `split`."""
    if one.layout != torch.strided or not one.ndim:
        return False
    is_shared = one.untyped_storage().data_ptr() == other.untyped_storage().data_ptr()
    end = int(one.storage_offset()) + len(one) * one.stride(0)
    return len(one) != len(other) or (is_shared and int(other.storage_offset()) == end)


def _time_first(inputs: Any, output: Any, size: int | None) -> str | None:
    """What to say if the output does not have its samples first."""
    if isinstance(output, list) and is_list_of_samples(output, size):  # as a detector's
        return None
    sequences = [sorted(tensor.shape[:2]) for tensor in tensors_in(inputs)]
    for shape in (tensor.shape for tensor in tensors_in(output)):
        may_have_time = len(shape) > 2 or (len(shape) == 2 and sorted(shape) in sequences)
        if may_have_time and shape[0] != size == shape[1]:
            return (
                f"An output of shape {list(shape)} has the batch's {size} samples as its second "
                "dimension, and predict joins along the first. Pick out what you need, or "
                "transpose it, as with model_transform=lambda output: output.transpose(0, 1)."
            )
    return None


def _split(model: nn.Module, batch: Any, may_lack_target: bool) -> tuple[Any, Any]:
    inputs, target = inputs_and_target(batch)
    may_lack_target = may_lack_target and target is not None and not isinstance(batch, Mapping)
    if may_lack_target and _accepts(model, len(batch)) and not _accepts(model, len(batch) - 1):
        return tuple(batch), None
    if may_lack_target and _accepts(model, len(batch)) and _takes_mask(model, batch):
        raise ValueError(
            "The batch's last tensor may be a target, or the mask that the model can take. Pass "
            "pass_targets=True to give it to the model, or with_targets=True if it is a target."
        )
    return inputs, target


def _takes_mask(model: nn.Module, batch: Any) -> bool:
    """Whether the batch's last tensor fits its first as a mask, and the model has one there."""
    name = list(inspect.signature(unwrap(model).forward).parameters)[: len(batch)][-1]
    shape, last = getattr(batch[-1], "shape", ()), batch[-1]
    fits = len(shape) > 1 and shape == getattr(batch[0], "shape", ())[: len(shape)]
    return fits and "mask" in name and last.equal(last.bool().to(last))


def _accepts(model: nn.Module, count: int) -> bool:
    try:
        inspect.signature(unwrap(model).forward).bind(*range(count))
    except TypeError:
        return False
    except ValueError:  # of a scripted model nothing can be told
        return count == 1
    return True


def _kept(value: Any, size: int | None) -> Any:
    """A copy on the CPU, since a model may write into the same tensor for the next batch."""

    def has_samples(part: Any) -> bool:
        # A tuple of tensors is a model's several outputs, however many samples there are.
        is_several = type(part) is tuple and not all(isinstance(item, Mapping) for item in part)
        return size is not None and not is_several and is_list_of_samples(part, size)

    def kept(leaf: Any, _: object) -> Any:
        copy = map_tensors(leaf, lambda x: x.detach().to("cpu", copy=True))
        if isinstance(copy, Tensor):
            return torch.atleast_1d(copy)
        return Items(copy) if has_samples(copy) else copy

    value = map_leaves(value, kept, lambda part: is_packed(part) or has_samples(part))
    if not parts_by_keys(value):
        raise TypeError(f"predict joins tensors, and there is none in {value!r}.")
    return value


def _joinable(results: Iterable[Any]) -> Iterator[Any]:
    """An LSTM's hidden state has its layers first, and joining it there would mean nothing."""
    count = 0
    for count, result in enumerate(results, start=1):
        shapes = [list(tensor.shape) for tensor in tensors_in(result) if tensor.shape != (1,)]
        if count > 1 and len({shape[0] for shape in shapes}) > 1:
            raise ValueError(
                f"Not all of the shapes {shapes} have the batch as their first dimension, so they "
                "cannot be joined. Pick out what you need with model_transform=, such as "
                "lambda output: output[0]."
            )
        yield result
    if not count:
        raise ValueError("data has no batches, so there is nothing to predict.")


def _is_dealt_out(ranks: Group, loader: Any) -> bool:
    sampler = sampler_of(loader, DistributedSampler)
    return sampler is not None and sampler.num_replicas == ranks.size > 1


def _over_ranks(ranks: Group, loader: Any, results: Iterator[Any]) -> Iterator[Any]:
    """A `DistributedSampler` deals samples out in turn, and repeats some. This undoes both."""
    if not _is_dealt_out(ranks, loader):
        yield from results
        return
    left = len(sampler_of(loader, DistributedSampler).dataset)
    for result in results:
        by_part = zip(*ranks.gathered(list(parts_by_keys(result).values())), strict=True)
        merged = [_interleaved(shares, left) for shares in by_part]
        left -= len(merged[0])
        yield with_parts(result, iter(merged))


def _interleaved(shares: tuple[Any, ...], most: int) -> Tensor | Items:
    if isinstance(shares[0], Tensor):
        return torch.stack(shares, 1).flatten(0, 1)[:most]
    rows = zip(*(share.items for share in shares), strict=True)
    return Items([item for row in rows for item in row][:most])
