"""Choosing the checkpoint to continue from."""

import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from torch import Tensor

from ignite_tb_ext._torch.distributed import rank, world_size
from ignite_tb_ext.control.resume.ranks import Ranks
from ignite_tb_ext.control.resume.store import Store, UnusableError


def newest_valid(
    store: Store, ranks: Ranks, parameters: Sequence[Tensor]
) -> tuple[Path, dict[str, Any]] | None:
    """Its path and contents, with this rank's part under `"own"`. None in an empty folder."""
    paths = ranks.from_first(store.paths)
    for path in paths:
        try:
            with ranks.together():
                saved = store.read(path)
                owns = saved.pop("ranks")
            if len(owns) != world_size():
                raise UnusableError(
                    f"{path} was saved with a world size of {len(owns)}, and this run has "
                    f"{world_size()}. Start {len(owns)} again, or take the weights out of the file "
                    "and give AutoResume a new directory."
                )
            saved["own"] = owns[rank()]
            return path, ranks.with_shards(saved, path, parameters)
        except UnusableError:
            raise
        except Exception as error:
            cause = f"{type(error).__name__}: {error}"
            warnings.warn(f"Skipping the damaged checkpoint {path} ({cause}).", stacklevel=2)
    if paths:
        raise RuntimeError(
            f"None of the {len(paths)} checkpoints in {store.directory} can be read, and they have "
            "been left as they are. To start over, move them away or use a new directory."
        )
    return None
