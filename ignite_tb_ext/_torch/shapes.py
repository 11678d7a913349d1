"""Comparing saved tensors with those that they are to be loaded into."""

from collections.abc import Collection, Mapping
from typing import Any

from torch import Tensor
from torch.nn.parameter import is_lazy


def describe_mismatch(
    saved: Mapping[str, Any], present: Mapping[str, Any], *, ignore: Collection[str] = ()
) -> str:
    """The first differences in names and shapes, or "". Saved keys in `ignore` always fit."""
    differences = [f"{key} is not in the checkpoint" for key in present if key not in saved]
    for key, value in saved.items():
        if key in ignore:
            continue
        if key not in present:
            differences.append(f"{key} is not in the model")
        elif isinstance(value, Tensor) and not is_lazy(present[key]):
            there, here = list(value.shape), list(present[key].shape)
            if there != here:
                differences.append(f"{key} has shape {there} in the checkpoint and {here} here")
    more = f", and {len(differences) - 4} more" if len(differences) > 4 else ""
    return "; ".join(differences[:4]) + more
