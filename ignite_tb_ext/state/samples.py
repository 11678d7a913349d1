"""Telling the samples that a script keeps from its state, so that no checkpoint holds them."""

import re
from collections.abc import Collection, Container
from pathlib import PurePath
from typing import Any, Literal

import numpy as np
import torch
from torch import Tensor

from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._torch.dtensors import is_sharded
from ignite_tb_ext._torch.nested import has_only_builtins, is_graph, leaves, tensors_in
from ignite_tb_ext.state.known import digest

_FEWEST = 4  # fewer values may be equal by chance
_MOST_KINDS = 16
_FILE = re.compile(r"(?P<folder>.*/)?(?P<stem>[^/]*)(?P<extension>\.[A-Za-z]\w{1,3})")


class SampleTest:
    """Compares values with the latest batches.

    Args:
        batch: The trainer's.
        weights: The shapes of the models' weight matrices. A copy of those is no sample.
        others: The evaluators'.

    Attributes:
        texts: Those of all these batches.
    """

    def __init__(self, batch: Any, weights: Collection[tuple[int, ...]], *others: Any) -> None:
        self._batch = _samples_in(batch)
        # These are known by their values alone: state has their shapes too often.
        parts = (part for _, part in leaves((batch, *others), has_only_builtins))
        apart = *others, *(part.to_dict() for part in parts if is_graph(part))
        self._all = self._batch + [x for one in apart for x in _samples_in(one)]
        self._weights = weights
        self.texts = _texts_in((batch, *others))
        self._forms = set(map(_form_of, self.texts)) - {""}

    def names_samples(self, keys: Collection[Any], known: Container[str]) -> bool:
        """Whether a dict goes by samples' texts or file names.

        A few `known` ones are chance, and a few keys in all are tasks or classes, unless they are
        sentences or file names, as the batch's texts are.
        """
        alike = (key for key in keys if type(key) is str and _form_of(key) in self._forms)
        if self._forms and any(digest(key) not in known for key in alike):
            return True
        found = self.texts.intersection(keys) if self.texts else ()
        is_meant = len(found) >= _FEWEST or any(digest(key) not in known for key in found)
        return is_meant and (len(keys) > _MOST_KINDS or 2 * len(found) >= _MOST_KINDS)

    def is_batch(self, value: Any) -> bool:
        """Whether its tensors are a batch's own and unwritten, as in an exact Gaussian process."""
        places = {x.data_ptr() for x in self._batch}
        own = [
            type(x) is Tensor and x.layout == torch.strided and x.data_ptr() in places
            for x in tensors_in(value)
        ]
        return bool(own) and all(own) and not any(map(tensor_version, tensors_in(value)))

    def has_pictures(self, state: Any) -> bool:
        """Whether an encoded value has a tensor in the shape of the batch's pictures."""
        pictures = {x.shape[1:] for x in self._batch if x.ndim > 3}
        return any(tensor.shape[1:] in pictures for tensor in tensors_in(state))

    def verdict(
        self, state: Any, *, by_shape: bool = True
    ) -> Literal["values", "pool", "shape", None]:
        """What an encoded value has in common with the samples. A pool has them among more."""
        parts = [leaf for _, leaf in leaves(state)]
        tensors = [part for part in parts if isinstance(part, Tensor) and part.ndim]
        numbers = np.array([part for part in parts if type(part) in (int, float)], dtype=float)
        for x in self._all:
            sizes = [tensor.numel() for tensor in tensors[-8:] if _shares_a_row(tensor, x)]
            if sizes or _ends_in(numbers, x):
                return "pool" if max(sizes, default=0) > x.numel() else "values"
        if any(_has_values_of(tensor, x) for x in self._all for tensor in tensors[-8:]):
            return "shape"  # a patch that the run learns may have the levels of 8-bit pictures too
        if any(_is_rescaled(tensor, x) for x in self._all for tensor in tensors[-8:]):
            return "shape"
        if not by_shape:
            return None
        listed = _shape_of_lists(state)
        for row in (x.shape[1:] for x in self._batch if x[0].numel() >= _FEWEST):
            if listed[1:][-len(row) :] == list(row):
                return "shape"  # an earlier batch's `tolist`
        shapes = {x.shape for x in self._batch}
        flat = {torch.Size([len(x), x[0].numel()]) for x in self._batch if x.ndim > 2}
        padded = {t.shape for t in tensors for x in self._batch if _is_padded_otherwise(t, x)}
        shapes |= {shape for shape in flat | padded if shape not in self._weights}
        rows = {x.shape[1:] for x in self._batch if x.ndim > 1}
        is_mixed = len({tensor.shape for tensor in tensors} - shapes) > 1
        if is_mixed and any(tensor.shape in self._weights for tensor in tensors):
            return None
        others = (t.shape for t in tensors if t.shape in shapes or t.shape not in self._weights)
        return "shape" if any(s in shapes | rows or s[1:] in rows for s in others) else None


def _samples_in(batch: Any) -> list[Tensor]:
    """A batch's tensors. One number beside each input, such as its class, is no sample."""
    dense = (x for x in tensors_in(batch) if x.layout == torch.strided and not x.is_nested)
    found = [x.detach() for x in dense if x.ndim and x.numel() and not is_sharded(x)]
    wide = {len(x) for x in found if x.numel() > len(x)}
    return [x for x in found if x.numel() > len(x) or len(x) not in wide]


def _has_values_of(tensor: Tensor, x: Tensor) -> bool:
    """Whether it has the first sample's fractions in any layout, as a grid of pictures does."""
    is_precise = all(t.dtype in (torch.float32, torch.float64) for t in (tensor, x))
    if not is_precise or is_sharded(tensor) or tensor.layout != torch.strided:
        return False
    values = x[0].flatten()[:: x[0].numel() // 1024 + 1].cpu().unique()
    values = values[values.frac() != 0][:_MOST_KINDS].tolist()
    return len(values) >= 2 * _FEWEST and all((tensor == value).any() for value in values)


def _is_rescaled(tensor: Tensor, x: Tensor) -> bool:
    """Whether it is the batch, normalised."""
    is_plain = tensor.layout == torch.strided and not is_sharded(tensor)
    if not (is_plain and tensor.is_floating_point() and tensor.shape == x.shape and x.ndim > 2):
        return False
    both = torch.stack([t[(0,) * (x.ndim - 2)].flatten().cpu().float() for t in (tensor, x)])
    return both.shape[1] >= _MOST_KINDS and bool(both.corrcoef()[0, 1] > 0.9999)


def _is_padded_otherwise(tensor: Tensor, x: Tensor) -> bool:
    """Whether it may be another batch of tokens, which has a length of its own."""
    is_alike = (tensor.dtype, tensor.ndim, len(tensor)) == (x.dtype, x.ndim, len(x))
    return is_alike and x.ndim == 2 and x.dtype in (torch.int32, torch.int64)


def _texts_in(batch: Any) -> set[str]:
    """A batch's texts; of paths, also the files' names."""
    texts = [leaf for _, leaf in leaves(batch) if type(leaf) is str]
    files = list(map(PurePath, texts))
    return {*texts, *(file.name for file in files), *(file.stem for file in files)}


def _form_of(text: str) -> str:
    """What sentences have in common, or files in a folder or a series. A mere name has nothing."""
    if len(text.split(maxsplit=_FEWEST)) > _FEWEST:
        return "prose"
    if (file := _FILE.fullmatch(text)) is None:
        return ""
    return (file["folder"] or re.sub(r"\d", "", file["stem"])) + file["extension"]


def _shape_of_lists(state: Any) -> list[int]:
    """The shape of a tensor whose `tolist` would begin as this encoded value does, if any would."""
    shape, items = [], [state]
    while type(first := items[0]) is tuple and first[0].startswith(("list", "deque")) and first[1]:
        shape.append(len(items := first[1]))
    return shape if {*map(type, items)} in ({int}, {float}) else []


def _shares_a_row(tensor: Tensor, x: Tensor) -> bool:
    """Whether the batch has the tensor's first row; or, if that is larger, it has the batch's."""
    width = x[0].numel() if x.ndim > 1 else len(x)
    if width < 2 or tensor.numel() % width or is_sharded(tensor) or tensor.layout != torch.strided:
        return False
    few, many = (tensor, x) if tensor.numel() <= x.numel() else (x, tensor)
    row = few.reshape(-1, width)[0].to(many)
    return bool((row != row[0]).any() and (many.reshape(-1, width) == row).all(1).any())


def _ends_in(numbers: Any, x: Tensor) -> bool:
    """Whether a list has just been given the batch, or one of its rows, as `tolist` gives them."""
    if not len(numbers) or x.is_complex():
        return False
    for width in {x.numel(), x[0].numel()}:
        if _FEWEST <= width <= len(numbers):
            rows = x.reshape(-1, width)
            alike = rows[rows[:, 0].cpu().double() == numbers[-width]].cpu().double().numpy()
            if (alike == numbers[-width:]).all(1).any():
                return True
    return False
