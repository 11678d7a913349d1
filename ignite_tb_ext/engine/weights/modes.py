"""Finding the layers that add a term to the loss in train mode only, as a quantiser does.

An experiment runs a model's layers in eval mode, so that they neither draw noise nor use their
batch's statistics. It would never see such a term.
"""

from collections.abc import Callable, Sequence
from itertools import chain

from torch import nn

from ignite_tb_ext._compat.torch_compat import BatchNorm, all_modules
from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._torch.modules import unwrap


def layers_with_terms(
    models: Sequence[nn.Module], terms_with: Callable[[list[nn.Module]], set[str]], ranks: Group
) -> list[nn.Module]:
    """The fewest layers, class by class, that must be in train mode for the loss to be complete.

    Args:
        models: In the modes that they train in.
        terms_with: Gives the names of the loss's terms, with only these layers in train mode.
        ranks: Those that call this together. A layer may make collectives, so they decide alike.
    """
    roots = {*models, *map(unwrap, models)}
    layers = [layer for layer in all_modules(models) if layer not in roots and _may_add(layer)]
    kinds = set(chain(*ranks.gathered([type(layer).__name__ for layer in layers])))

    def of_kinds(names: set[str]) -> list[nn.Module]:
        return [layer for layer in layers if type(layer).__name__ in names]

    # With no loss at all in eval mode, as in Faster R-CNN, the graph's proposal stands.
    if not kinds or not all(ranks.gathered(bool(shown := terms_with([])))):
        return []
    complete = terms_with(layers)
    if all(ranks.gathered(complete <= shown)):
        return []
    for kind in sorted(kinds):
        if all(ranks.gathered(complete <= terms_with(of_kinds(kinds - {kind})))):
            kinds.remove(kind)
    return of_kinds(kinds)


def _may_add(layer: nn.Module) -> bool:
    is_torchs = isinstance(layer, BatchNorm) or type(layer).__module__.startswith("torch.")
    return layer.training and not is_torchs
