"""Finding the module that an evaluator scores: a network, a part, or a copy such as an average."""

from ignite.engine import Engine
from torch import nn
from torch.jit import ScriptModule

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext._torch.hooks import Hooks, is_observed
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.replay import used_by


class ScoredCopy:
    """Watches one evaluation, if the evaluator may call more than the `live` model."""

    def __init__(self, live: nn.Module, trainer: Engine, evaluator: Engine) -> None:
        averages = (x for x in used_by(step_function(evaluator)) if issubclass(type(x), Average))
        referred = all_modules([*models_used_by(evaluator), *(x.model for x in averages)])
        trained = {unwrap(live), *(unwrap(network.model) for network in networks(trainer))}
        self._live, self._hooks, self._called = live, Hooks(), set[nn.Module]()
        self._norms: set[nn.Module] = set()  # outside the model, and in train mode
        self._has_modes = False
        self._copies = [m for m in referred if m not in trained and _are_alike(m, unwrap(live))]

    def note_modes(self, trainer: Engine) -> None:
        """Call this after a step. A backbone that no optimizer has may still learn statistics."""
        if self._has_modes:
            return
        self._has_modes = True
        outside = set(all_modules(models_used_by(trainer))) - set(self._live.modules())
        self._norms = {
            m for m in outside if m.training and getattr(m, "track_running_stats", False)
        }

    def start(self) -> None:
        self.stop()
        self._called.clear()
        models = [self._live, *self._copies] if self._copies else []
        for module in all_modules([*models, *self._norms]):
            if not isinstance(module, ScriptModule):
                self._hooks.add(module.register_forward_pre_hook(self._note))

    def stop(self) -> None:
        self._hooks.remove_all()

    def model(self) -> nn.Module:
        """The one that was scored. Raises if the score goes by statistics that it lacks."""
        model = self._chosen()
        if (self._called & self._norms) - set(all_modules([model, *self._copies])):
            raise ValueError(
                "The evaluator runs batch norm layers that learn their statistics, but are outside "
                "the model that KeepBest would keep. Put them in eval mode, as FreezeLayers does, "
                "or pass a model= that has all the parts, such as nn.Sequential(backbone, head)."
            )
        return model

    def _chosen(self) -> nn.Module:
        """The live one, unless only a copy was called."""
        own = set(self._live.modules())
        copies = [m for m in self._copies if self._called.intersection(m.modules()) - own]
        shared = set(all_modules(self._copies))
        if not copies or self._called & own - shared:
            return self._live
        if len(copies) > 1:
            raise ValueError(
                "KeepBest cannot tell whose weights to keep: the evaluator calls several copies of "
                "the model, and not the model itself. Pass the one that it scores as model=."
            )
        return copies[0]

    def _note(self, module: nn.Module, inputs: object) -> None:
        if is_observed():  # an average's refit calls the live model
            self._called.add(module)


def evaluated_part(network: Network, evaluator: Engine) -> nn.Module:
    """The script's own model, within what was found for an optimizer.

    That may be a container which joins the model and a loss, or a wrapper around the model and its
    average. The part is the smallest module that has all that the evaluator uses of it, and the
    trained weights that belong with that.
    """
    whole, evaluated = network.model, list(map(unwrap, models_used_by(evaluator)))
    owners = list(map(unwrap, whole.children() if type(whole) is nn.Module else [whole]))
    shared = {module: {*module.parameters()} & {*whole.parameters()} for module in evaluated}
    used = [o for o in owners if any(part & {*o.parameters()} for part in shared.values())]
    used = used or [o for o in owners if any(_are_alike(o, m) for m in all_modules(evaluated))]
    held = {parameter for group in network.groups for parameter in group["params"]}
    trained = held & {parameter for owner in used for parameter in owner.parameters()}

    def is_enough(module: nn.Module) -> bool:
        needed = trained.union(*(shared[m] for m in evaluated if not _are_alike(m, module)))
        return bool(trained) and needed <= {*module.parameters()}

    named = [*evaluated, *owners]
    alike = (m for m in all_modules(named) if any(_are_alike(m, other) for other in named))
    return min(filter(is_enough, alike), key=lambda m: len(all_modules([m])), default=whole)


def _are_alike(one: nn.Module, other: nn.Module) -> bool:
    return type(one) is type(other) and _names(one) == _names(other)


def _names(model: nn.Module) -> list[str]:
    return [name for name, _ in unwrap(model).named_parameters()]
