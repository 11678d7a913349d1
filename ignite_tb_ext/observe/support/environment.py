"""What a run depends on beside its script: versions, the seed, threads and the commit."""

import os
import platform
import subprocess
import sys
from contextlib import suppress
from functools import cache
from importlib import metadata
from pathlib import Path
from typing import Any

import torch

_LIBRARIES = ("torch", "torchvision", "ignite", "numpy", "wandb", "transformers", "timm", "monai")


def environment() -> dict[str, Any]:
    return {
        "seed": torch.initial_seed(),
        "threads": torch.get_num_threads(),
        "deterministic": torch.are_deterministic_algorithms_enabled(),
        "cudnn_benchmark": torch.backends.cudnn.benchmark,
        "versions": _versions(),
        "git_commit": _commit(),
    }


def _versions() -> dict[str, str]:
    versions = {"python": platform.python_version()}
    for name in _LIBRARIES:
        if name in sys.modules:
            versions[name] = str(getattr(sys.modules[name], "__version__", "unknown"))
    return versions | _own_version()


@cache  # searching the installed packages takes milliseconds
def _own_version() -> dict[str, str]:
    try:
        return {"ignite_tb_ext": metadata.version("ignite_tb_ext")}
    except metadata.PackageNotFoundError:
        return {}


@cache  # the code that runs is that of the process's start
def _commit() -> str | None:
    """That of the script's repository, followed by `-dirty` if tracked files have been edited."""
    script = getattr(sys.modules["__main__"], "__file__", None)
    with suppress(OSError, subprocess.SubprocessError):
        return subprocess.run(
            ["git", "describe", "--always", "--dirty", "--abbrev=12", "--exclude=*"],
            cwd=script and Path(script).resolve().parent,
            env=os.environ | {"GIT_OPTIONAL_LOCKS": "0"},
            capture_output=True,
            text=True,
            check=True,
            timeout=5,
        ).stdout.strip()
    return None
