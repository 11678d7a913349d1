"""Taking a model's body, to put a new head on it."""

from collections import OrderedDict
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

from ignite_tb_ext._checks import checked_module
from ignite_tb_ext._torch.modules import device_of, unwrap
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext.analysis.dry_run import inference

_CONVOLUTIONS = (nn.Conv1d, nn.Conv2d, nn.Conv3d)
_SIZED = (*_CONVOLUTIONS, nn.Linear, nn.RNNBase, nn.Embedding)  # layers that set a width
_SIDES = (64, 32, 28, 128, 224, 256, 299)  # of the inputs to try


def cut_model(model: nn.Module, cut: int | str | None = None) -> nn.Sequential:
    """The model's first children in a row, under their names. They share the model's weights.

    That is the model's own computation only if its `forward` calls its children in order.

    Args:
        model: A backbone, such as a ResNet.
        cut: How many children to keep, or if negative to drop; or the name of the first to drop.
            By default that is the last one with a pooling layer and no convolution in it, unless
            most of the convolutions come after it.

    Examples:
        >>> from ignite_tb_ext.analysis import cut_model
        >>> cut_model(torch.nn.Sequential(model, torch.nn.ReLU(), torch.nn.Linear(3, 2)), -1)
        Sequential(
          (0): Linear(in_features=4, out_features=3, bias=True)
          (1): ReLU()
        )
    """
    checked_module("model", model)
    # `named_children` would name a reused child only once.
    modules = unwrap(model).named_modules(remove_duplicate=False)
    children = [(name, child) for name, child in modules if name and "." not in name]
    names = [name for name, _ in children]
    if cut is None:
        pools = [index for index, (_, child) in enumerate(children) if _pools(child)]
        sizes = [
            sum(isinstance(m, _CONVOLUTIONS) for m in child.modules()) for _, child in children
        ]
        # A stem's pooling is not the head's, which may be a function.
        pools = [index for index in pools if sum(sizes[index:]) <= sum(sizes[:index])]
        if not pools:
            raise ValueError(
                f"{type(model).__name__} has no pooling layer after its body. Pass cut=, a number "
                f"of children or one of their names: {', '.join(names)}."
            )
        cut = pools[-1]
    count = names.index(cut) if isinstance(cut, str) and cut in names else cut
    if not isinstance(count, int) or count == 0 or not -len(names) < count <= len(names):
        raise ValueError(
            f"cut={cut!r} does not leave some of the model's {len(names)} children. Pass a number "
            f"of them, or the name of the first to drop: {', '.join(names[1:])}."
        )
    return nn.Sequential(OrderedDict(children[:count]))


def num_features(model: nn.Module, *inputs: Any, dim: int | None = None) -> int:
    """The width of the model's output, found by running it. That changes nothing.

    Args:
        model: A backbone.
        inputs: What to call it with. By default zeros that fit its first layer.
        dim: The dimension that holds the features. By default the second or the last, whichever
            is as wide as a last linear layer; or else a convolution's channels.

    Examples:
        >>> from ignite_tb_ext.analysis import num_features
        >>> num_features(torch.nn.Sequential(torch.nn.Conv2d(3, 16, 3), torch.nn.ReLU()))
        16
    """
    model = unwrap(checked_module("model", model))
    device = device_of(model)
    with inference(model):
        if inputs:
            output = model(*map_tensors(inputs, lambda x: x.to(device=device, copy=True)))
        else:
            output = _output_for_zeros(model)
    features = next(tensors_in(output), None)
    if features is None or features.ndim < 2:
        raise ValueError("The model returned no tensor with a dimension for features.")
    if dim is None:
        sized = [layer for layer in model.modules() if isinstance(layer, _SIZED)]
        is_sequence = features.ndim == 3 and not (sized and isinstance(sized[-1], _CONVOLUTIONS))
        widths = [layer.out_features for layer in sized[-1:] if isinstance(layer, nn.Linear)]
        likely = (-1, 1) if is_sequence else (1, -1)
        dim = next((at for at in likely if features.shape[at] in widths), likely[0])
    return features.shape[dim]


def _pools(module: nn.Module) -> bool:
    inside = list(module.modules())
    has_pool = any("Pool" in type(layer).__name__ for layer in inside)
    return has_pool and not any(isinstance(layer, _CONVOLUTIONS) for layer in inside)


def _output_for_zeros(model: nn.Module) -> Any:
    failure = None
    for zeros in _likely_inputs(model):
        try:
            return model(zeros)
        except (RuntimeError, ValueError, TypeError, AssertionError) as error:
            failure = error
    raise ValueError(
        f"num_features cannot guess what {type(model).__name__} takes. Pass an example: "
        "num_features(model, x)."
    ) from failure


def _likely_inputs(model: nn.Module) -> Iterator[Tensor]:
    first = next((layer for layer in model.modules() if isinstance(layer, _SIZED)), None)
    if first is None:
        return
    weight = next(first.parameters())
    if isinstance(first, nn.Embedding):
        yield weight.new_zeros(2, 2, dtype=torch.int64)
    elif isinstance(first, nn.RNNBase):
        yield weight.new_zeros(2, 2, first.input_size)
    elif isinstance(first, nn.Linear):
        yield weight.new_zeros(2, first.in_features)
    else:
        for side in _SIDES[: 2 if isinstance(first, nn.Conv3d) else None]:
            yield weight.new_zeros(1, first.in_channels, *[side] * len(first.kernel_size))
