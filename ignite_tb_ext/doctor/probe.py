"""Calling a model again on a batch that has been changed, to see which outputs move."""

from collections.abc import Callable, Mapping
from contextlib import ExitStack
from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from torch.backends import mha

from ignite_tb_ext._distributed.lockstep import refusing_collectives
from ignite_tb_ext._torch.modules import eval_mode
from ignite_tb_ext._torch.nested import Keys, is_packed, leaves, map_leaves
from ignite_tb_ext.doctor.recording import Forward
from ignite_tb_ext.engine.isolation.preserve import preserve_state

_MOST_VALUES = 1 << 22  # of an output; beyond that, part of its last dimension stands for it


class Probe:
    """One forward pass, to be made again in eval mode, from the same RNG state each time.

    Attributes:
        inputs: The tensors that the model was given, by their keys in `(args, kwargs)`.
        used: The keys of the outputs that the loss was computed from.
    """

    def __init__(self, forward: Forward, reached: set[Any]) -> None:
        self.forward = forward
        self.inputs = _tensors_by_keys((forward.args, forward.kwargs))
        outputs = _tensors_by_keys(forward.output)
        self.used = [keys for keys, output in outputs.items() if output.grad_fn in reached]
        dense = [keys for keys in self.used if outputs[keys].ndim]
        self._main = next(iter(dense or [k for k, output in outputs.items() if output.ndim]), None)

    @cached_property
    def draws(self) -> bool:
        """Whether the model draws random numbers, other than for dropout."""
        names = ("rand", "normal", "bernoulli", "uniform", "gumbel", "multinomial")
        return any(call.name.startswith(names) for call in self.forward.calls)

    @cached_property
    def baseline(self) -> dict[Keys, Tensor]:
        return self.run({})

    @property
    def output(self) -> Tensor | None:
        """The first output that the loss used, if it is more than a number, and is finite."""
        output = self.baseline.get(self._main)  # type: ignore[arg-type]
        return output if output is not None and bool(output.isfinite().all()) else None

    @cached_property
    def tolerance(self) -> float:
        """What rounding could do to `output`, and a model that gives other results each time."""
        output = self.baseline[self._main]  # type: ignore[index]
        is_half = self.forward.autocast or any(
            p.itemsize < 4 for p in self.forward.model.parameters()
        )
        rounding = (0.04 if is_half else 2e-4) * float(output.abs().amax())
        return max(rounding, 10 * float((self.output_for({}) - output).abs().amax()))

    def output_for(self, changed: Mapping[Keys, Tensor]) -> Tensor:
        """`output` as it is with these tensors in place of those `inputs`."""
        return self.run(changed)[self._main]  # type: ignore[index]

    def moved(
        self, changed: Mapping[Keys, Tensor], undo: Callable[[Tensor], Tensor] | None = None
    ) -> Tensor:
        """Which values of `output` differ with these inputs, after `undo` is applied to it."""
        output, before = self.output_for(changed), self.baseline[self._main]  # type: ignore[index]
        if output.shape != before.shape:  # it goes by the values, as a detector's does
            return torch.zeros_like(before, dtype=torch.bool)
        return ((undo(output) if undo else output) - before).abs() > self.tolerance

    def moved_by(self, parameters: dict[str, Tensor]) -> Tensor:
        """Which values of `output` differ with these parameters in place of the model's."""
        output, before = self.run({}, parameters)[self._main], self.baseline[self._main]  # type: ignore[index]
        return (output - before).abs() > self.tolerance

    def depends_on(self, parameters: Mapping[str, Tensor]) -> bool:
        """Whether any output that the loss used moves with these parameters of the model's."""
        shifted = {name: -0.5 * p.detach() + 0.1 for name, p in parameters.items()}
        outputs = self.run({}, shifted)
        if not outputs.keys() & self.baseline.keys() >= {*self.used}:  # some come only in training
            return True
        pairs = ((outputs[keys], self.baseline[keys]) for keys in self.used)
        return not self.used or not all(
            new.shape == old.shape and torch.allclose(new, old, 1e-4, 1e-6) for new, old in pairs
        )

    def run(
        self, changed: Mapping[Keys, Tensor], parameters: dict[str, Tensor] | None = None
    ) -> dict[Keys, Tensor]:
        def given(leaf: Any, keys: Keys) -> Any:
            # A copy, since the model may write into it.
            return changed.get(keys, leaf).detach().clone() if isinstance(leaf, Tensor) else leaf

        model = self.forward.model
        args, kwargs = map_leaves((self.forward.args, self.forward.kwargs), given, is_packed)
        with ExitStack() as stack:
            stack.enter_context(preserve_state(model))
            stack.enter_context(eval_mode(model))
            stack.enter_context(torch.compiler.set_stance("force_eager"))
            stack.enter_context(refusing_collectives())
            # The fused attention of eval mode reads a float mask otherwise than training does.
            stack.callback(mha.set_fastpath_enabled, mha.get_fastpath_enabled())
            mha.set_fastpath_enabled(False)
            if self.forward.autocast is not None:
                stack.enter_context(torch.autocast(*self.forward.autocast))
            if parameters is None:
                output = model(*args, **kwargs)
            else:
                output = torch.func.functional_call(model, parameters, args, kwargs)
            wanted = {*self.used, self._main}
            return {k: _kept(v) for k, v in _tensors_by_keys(output).items() if k in wanted}


def _tensors_by_keys(value: Any) -> dict[Keys, Tensor]:
    return {keys: leaf for keys, leaf in leaves(value, is_packed) if isinstance(leaf, Tensor)}


def _kept(output: Tensor) -> Tensor:
    if output.numel() > _MOST_VALUES and output.ndim > 2:
        output = output[..., : max(output.shape[-1] * _MOST_VALUES // output.numel(), 1)]
    return output.abs() if output.is_complex() else output.to(torch.float32, copy=True)
