"""Reading, seeding and restoring RNG state."""

import random
from collections.abc import Mapping
from typing import Any

import numpy as np
import torch

from ignite_tb_ext._compat.torch_compat import TorchDispatchMode
from ignite_tb_ext._torch.loaders import generators_of
from ignite_tb_ext._torch.nested import map_leaves

GENERATORS = (torch.Generator, np.random.Generator, np.random.RandomState, random.Random)
_DRAWS = frozenset({
    "bernoulli", "bernoulli_", "exponential_", "normal", "normal_", "rand", "rand_like", "randint",
    "randint_like", "randn", "randn_like", "random_", "uniform_",
})  # fmt: skip


class ConstantNoise(TorchDispatchMode):
    """Makes each kind of random draw give one value throughout, and dropout drop nothing.

    A sample then gets the same noise wherever it stands in a batch.
    """

    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._values: dict[tuple[Any, ...], torch.Tensor] = {}

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result, name = func(*args, **(kwargs or {})), func.__name__.partition(".")[0]
        if name == "native_dropout":
            return args[0] / (1 - args[1]), torch.ones_like(result[1])
        if name in _DRAWS and result.numel():
            kind = (name, result.dtype, *(arg for arg in args if isinstance(arg, int | float)))
            value = self._values.setdefault(kind, result.flatten()[0].clone())
            result.fill_(1 if name.startswith("bernoulli") else value)
        return result


def generator_state(generator: Any) -> Any:
    """A generator's state, in types that `torch.load(weights_only=True)` accepts."""
    if isinstance(generator, torch.Generator):
        return generator.get_state()
    if isinstance(generator, random.Random):
        return None if isinstance(generator, random.SystemRandom) else generator.getstate()
    is_new = isinstance(generator, np.random.Generator)
    state = generator.bit_generator.state if is_new else generator.get_state(legacy=False)
    return map_leaves(state, lambda x, _: x.tolist() if isinstance(x, np.ndarray) else x)


def set_generator_state(generator: Any, state: Any) -> None:
    if isinstance(generator, np.random.Generator):
        generator.bit_generator.state = state
    elif not isinstance(generator, random.Random):
        generator.set_state(state)
    elif state is not None:
        generator.setstate(state)


def seed_everything(seed: int, *, with_devices: bool = False) -> None:
    """Seed all generators inside `preserve_state`, so that a resumed run draws the same numbers."""
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)
    if with_devices and torch.cuda.is_initialized():  # or the seed would wait for training
        torch.cuda.manual_seed_all(seed)
    if with_devices and (other := _other_accelerator()) is not None:
        module = getattr(torch, other)
        (getattr(module, "manual_seed", None) or module.manual_seed_all)(seed)


def rng_state(data: Any = None) -> dict[str, Any]:
    """The state of every global generator, and of those that the loader `data` has of its own.

    It is in types that `torch.load(weights_only=True)` accepts.
    """
    state = {
        "python": random.getstate(),
        "numpy": generator_state(np.random),
        "torch": torch.get_rng_state(),
    }
    if torch.cuda.is_initialized():
        state["cuda"] = torch.cuda.get_rng_state_all()
    if (other := _other_accelerator()) is not None:
        state[other] = getattr(torch, other).get_rng_state()
    return {"global": state, "own": [generator.get_state() for generator in generators_of(data)]}


def set_rng_state(saved: Mapping[str, Any], data: Any = None) -> None:
    state = saved["global"]
    random.setstate(state["python"])
    np.random.set_state(state["numpy"])
    torch.set_rng_state(state["torch"])
    if "cuda" in state and torch.cuda.is_available():
        for gpu, of_gpu in enumerate(state["cuda"][: torch.cuda.device_count()]):
            # Setting a state, even the present one, makes cuDNN reseed recurrent layers' dropout.
            if not of_gpu.equal(torch.cuda.get_rng_state(gpu)):
                torch.cuda.set_rng_state(of_gpu, gpu)
    if (other := _other_accelerator()) in state:
        getattr(torch, other).set_rng_state(state[other])
    for generator, own in zip(generators_of(data), saved["own"], strict=False):
        generator.set_state(own)


def _other_accelerator() -> Any:
    """The type of the one that is no CUDA GPU, such as `"mps"` or `"xpu"`, if there is one."""
    try:
        kind = getattr(torch.accelerator.current_accelerator(), "type", "cuda")
    except RuntimeError:  # before torch 2.7, where there is none
        return None
    module = getattr(torch, kind)
    is_usable = kind != "cuda" and hasattr(module, "get_rng_state") and module.is_available()
    return kind if is_usable else None
