"""The step's latest output, for the handlers that read it at a restart before any step."""

from contextlib import suppress
from enum import Enum
from types import SimpleNamespace
from typing import Any

import numpy as np
import torch
from ignite.engine import State
from torch import Tensor

from ignite_tb_ext._torch.nested import has_only_builtins, map_leaves, parts_of
from ignite_tb_ext.state.encoding import NotStateError, decoded, encoded
from ignite_tb_ext.state.known import Known
from ignite_tb_ext.state.samples import SampleTest

_MOST_ITEMS = 8  # a longer list of numbers may be a sample


def stored_output(state: State) -> Any:
    """The output, encoded, with None for all but its single numbers: the rest may be samples."""
    samples = SampleTest(state.batch, ())

    def is_leaf(part: Any) -> bool:
        parts = parts_of(part) or {}
        if isinstance(part, tuple | list):
            is_row = type(part) is list or (
                has_only_builtins(part) and bool(samples.verdict(("", part)))
            )
            return len(parts) > _MOST_ITEMS or (is_row and part is not state.output)
        return not ({*map(type, parts)} <= {str} and samples.texts.isdisjoint(parts))

    def kept(leaf: Any, _: object) -> Any:
        if type(leaf) is SimpleNamespace:
            return SimpleNamespace(**map_leaves(vars(leaf), kept, is_leaf))
        if type(leaf) is dict and leaf and all(isinstance(key, Enum) for key in leaf):  # MONAI
            return map_leaves({key.value: part for key, part in leaf.items()}, kept, is_leaf)
        is_number = type(leaf) in (Tensor, np.ndarray) and leaf.shape in ((), (1,))
        return leaf if is_number or isinstance(leaf, int | float | np.number) else None

    with suppress(NotStateError):
        return encoded(map_leaves(state.output, kept, is_leaf), lambda _: False, Known((), {}))
    return None


def load_output(state: State, stored: Any) -> None:
    with suppress(NotStateError):  # the script no longer has its class
        state.output = decoded(stored, None, torch.device("cpu"), Known((), {}))
