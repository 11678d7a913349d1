"""Trying a script's gradient hooks, which must bear a gradient that is scaled or in parts."""

from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor
from torch.nn.parameter import is_lazy

from ignite_tb_ext._compat.torch_compat import gradient_hooks
from ignite_tb_ext._torch.modules import named_parameters
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.replay import used_by


def require_linear_hooks(network: Network) -> None:
    for name, parameter in named_parameters(network.model).items():
        if hasattr(parameter, "grad_sample"):
            raise RuntimeError(
                f"{name} of {network.name!r} has a gradient for each sample, as under Opacus. The "
                "optimizer goes by those, which cannot be weighed or unscaled here. Accumulate "
                "with Opacus's BatchMemoryManager, and use bfloat16 in place of float16."
            )
        if not all(_is_linear(hook, parameter) for hook in gradient_hooks(parameter)):
            raise RuntimeError(
                f"{name} of {network.name!r} has a hook that clips its gradient, or changes it in "
                "another way that depends on its size. The hook would see scaled parts of the "
                "gradient. Clip after backward, or with GradientClipping."
            )


def _is_linear(hook: Callable[[Tensor], Any], parameter: Tensor) -> bool:
    """Whether a hook of the user's does the same to a tiny gradient and to a huge one."""
    function = getattr(hook, "func", hook)  # another package's may log what it is given
    is_own = is_users(function) or str(getattr(function, "__module__", "torch")).startswith("torch")
    if not is_own or is_lazy(parameter) or any(isinstance(x, Iterator) for x in used_by(hook)):
        return True
    results = []
    for size in 2.0**-8, 2.0**14:
        with preserve_state(hook), suppress(Exception):  # it may need a real backward pass
            found = hook(probe := torch.full_like(parameter, size))
            results.append((probe if found is None else found).float() / size)
    return len(results) < 2 or results[0].allclose(results[1], rtol=0.01)
