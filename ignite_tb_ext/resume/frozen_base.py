"""The frozen part of a model, which a checkpoint may leave out."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tb_ext._compat.torch_compat import tensor_version
from ignite_tb_ext._torch.modules import bare_state_dict
from ignite_tb_ext.state.fingerprints import checksum, fingerprint


class FrozenBase:
    """The parameters that are frozen, and still as the script made them."""

    def __init__(self, model: nn.Module) -> None:
        self._model = model
        self._first = {key: _signs(p) for key, p in self._frozen().items()}
        self._checksums = {key: checksum(p) for key, p in self._frozen().items()}

    def checksums(self) -> dict[str, int]:
        """Each frozen tensor's checksum, by its key in the model's `state_dict`."""
        frozen = self._frozen().items()
        self._first = {
            key: self._first[key] for key, p in frozen if self._first.get(key) == _signs(p)
        }
        return {key: self._checksums[key] for key in self._first}

    def _frozen(self) -> dict[str, Tensor]:
        return {
            key: value
            for key, value in bare_state_dict(self._model, keep_vars=True).items()
            if isinstance(value, nn.Parameter) and not value.requires_grad and _is_dense(value)
        }


def require_same_base(name: str, model: nn.Module, checksums: Mapping[str, int]) -> None:
    present = bare_state_dict(model) if checksums else {}
    others = [
        key
        for key, saved in checksums.items()
        if key not in present or checksum(present[key]) != saved
    ]
    if others:
        more = f" and {len(others) - 1} more" if len(others) > 1 else ""
        raise ValueError(
            f"it leaves out the frozen weights of {name!r}, and {others[0]}{more} had other values "
            "then. Load the same base model, in the same precision"
        )


def _signs(parameter: Tensor) -> Any:
    """A write through `.data` does not show in the version."""
    return tensor_version(parameter), fingerprint(parameter)


def _is_dense(parameter: Tensor) -> bool:
    is_special = nn.parameter.is_lazy(parameter) or parameter.is_meta or parameter.is_quantized
    return parameter.layout == torch.strided and not is_special
