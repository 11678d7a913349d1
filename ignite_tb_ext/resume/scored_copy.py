"""Finding out whether an evaluator scores a network itself, or a copy such as its average."""

from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext._torch.hooks import Hooks, is_observed
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext.control.averaging.average import Average
from ignite_tb_ext.core.listeners import owner_of, users_entries
from ignite_tb_ext.engine.evaluators import NOT_ENTERED
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.engine.replay import used_by
from ignite_tb_ext.state.walk import find


class ScoredCopy:
    """Watches one evaluation, if the evaluator may call more than the `live` model."""

    def __init__(self, live: nn.Module, trainer: Engine, evaluator: Engine) -> None:
        averages = (x for x in used_by(step_function(evaluator)) if issubclass(type(x), Average))
        referred = all_modules([*models_used_by(evaluator), *(x.model for x in averages)])
        trained = {unwrap(network.model) for network in networks(trainer)}
        alike = (m for m in dict.fromkeys(referred) if type(m) is type(unwrap(live)))
        self._live, self._hooks, self._called = live, Hooks(), set[nn.Module]()
        self._norms: set[nn.Module] = set()  # outside the model, and in train mode
        self._has_modes = False
        self._copies = [m for m in alike if m not in trained and _names(m) == _names(live)]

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


def may_swap_weights(evaluator: Engine, metric: str) -> bool:
    """Whether a handler could put other weights in place as an evaluation ends.

    Scripts do so with a schedule-free optimizer, or with an average of their own. The `metric`
    must be an Ignite one: a handler that makes the score may fit weights for it.
    """
    entries = users_entries(evaluator, Events.EPOCH_COMPLETED, Events.COMPLETED)
    given = (x for entry in entries if isinstance(owner_of(entry), Metric) for x in entry[1])
    is_metric = any(isinstance(name, str) and name == metric for name in given)
    return is_metric and bool(
        find(*entries, kind=(nn.Module, Optimizer, Tensor), opaque=NOT_ENTERED)
    )


def _names(model: nn.Module) -> list[str]:
    return [name for name, _ in unwrap(model).named_parameters()]
