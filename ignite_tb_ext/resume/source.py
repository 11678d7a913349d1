"""The checkpoint of another run that a branch begins from. It is only ever read."""

import os
import re
from collections.abc import Mapping, Sequence
from typing import Any

from torch import Tensor

from ignite_tb_ext._folders import Folder, folder_at
from ignite_tb_ext.resume.ranks import Ranks
from ignite_tb_ext.resume.store import DamagedError, Store, iteration_in


class Source:
    """A checkpoint's file, or a folder, which stands for its newest.

    Args:
        given: As `start_from` has it.
        own: The branch's folder.
        storage_options: For fsspec.
    """

    def __init__(self, given: Any, own: Folder, storage_options: Mapping[str, Any] | None) -> None:
        self.location = folder_at("start_from", given, storage_options).location
        *_, name = re.split(r"[/\\]", text := str(self.location))
        self._iteration = iteration_in(name)
        inside = text if self._iteration is None else text.removesuffix(name)
        folder = folder_at("start_from", inside, storage_options)
        if os.path.realpath(folder.location) == os.path.realpath(own.location):
            raise ValueError(
                f"start_from is in {own}, so the branch would write into its source. Give "
                "AutoResume a new directory."
            )
        self._ranks = Ranks(Store(folder, keep=1))

    def address(self, iteration: int) -> str:
        return self._ranks.store.address(iteration)

    def read(self, parameters: Sequence[Tensor], blind: list[int]) -> dict[str, Any]:
        """Every rank must call this. The `blind` ones are taken not to see this folder either."""
        ranks, wanted = self._ranks, self._iteration
        ranks.blind = blind
        present = ranks.from_first(ranks.store.iterations)
        if not present or wanted not in (None, *present):
            has = f" Its folder has those of {present[::-1]}." * bool(present)
            raise FileNotFoundError(
                f"start_from is {self.location}, but there is no checkpoint of AutoResume's.{has} "
                "Pass one that is there, or its folder; keep_every= keeps them from being pruned."
            )
        try:
            return ranks.read(wanted or present[0], parameters)
        except DamagedError as error:
            raise ValueError(
                f"{self.address(wanted or present[0])} is damaged ({error}). Start from another."
            ) from error
