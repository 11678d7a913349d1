"""Reading, seeding and putting back the random streams."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch


def seed_streams(seed: int) -> None:
    """Inside `undisturbed`: make what is drawn next the same in every run, resumed or not."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


def random_state() -> dict[str, Any]:
    """Every global random stream, in types that `torch.load(weights_only=True)` accepts."""
    state = {
        "python": random.getstate(),
        "numpy": _without_arrays(np.random.get_state(legacy=False)),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if torch.backends.mps.is_available():
        state["mps"] = torch.mps.get_rng_state()
    return state


def set_random_state(state: Mapping[str, Any]) -> None:
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        for gpu, saved in enumerate(state["cuda"][: torch.cuda.device_count()]):
            # Setting a state, even the present one, makes cuDNN reseed recurrent layers' dropout.
            if not saved.equal(torch.cuda.get_rng_state(gpu)):
                torch.cuda.set_rng_state(saved, gpu)
    if "mps" in state and torch.backends.mps.is_available():
        torch.mps.set_rng_state(state["mps"])


def generators_of(loader: Any) -> list[torch.Generator]:
    """The generators that a loader and its samplers shuffle with, in place of the global one."""
    batch_sampler = getattr(loader, "batch_sampler", None)
    owners = (loader, getattr(loader, "sampler", None), getattr(batch_sampler, "sampler", None))
    found = (getattr(owner, "generator", None) for owner in owners)
    return list(dict.fromkeys(each for each in found if isinstance(each, torch.Generator)))


def _without_arrays(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _without_arrays(item) for key, item in value.items()}
    return value.tolist() if isinstance(value, np.ndarray) else value
