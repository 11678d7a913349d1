"""The weights that a validation has scored, although the script's handlers may change them."""

from typing import Any

import torch
from ignite.engine import Engine, Events
from ignite.metrics import Metric
from torch import Tensor, nn
from torch.jit import ScriptModule
from torch.optim import Optimizer

from ignite_tb_ext._compat.torch_compat import own_parameters
from ignite_tb_ext._distributed.groups import Group
from ignite_tb_ext._torch.hooks import Hooks, is_observed
from ignite_tb_ext._torch.modules import bare_state_dict, unwrap
from ignite_tb_ext.core.listeners import owner_of, users_entries
from ignite_tb_ext.engine.evaluators import NOT_ENTERED
from ignite_tb_ext.engine.exported import exported_weights
from ignite_tb_ext.engine.network import networks
from ignite_tb_ext.state.fingerprints import WeightMarks, fingerprint
from ignite_tb_ext.state.walk import find


class ScoredWeights:
    """Follows one validation from its start. All ranks make the same calls.

    Scripts swap weights in and back for a schedule-free optimizer, or for an average of their own.
    So the weights are copied after the last batch, if a handler could change them afterwards. That
    copy is what an Ignite metric has scored. A handler that makes the score may fit weights for it,
    so then the copy counts only for the tensors that were swapped in.
    """

    def __init__(self, model: nn.Module, trainer: Engine, evaluator: Engine, metric: str) -> None:
        self.model, self._trainer, self._evaluator, self._metric = model, trainer, evaluator, metric
        entries = users_entries(evaluator, Events.EPOCH_COMPLETED, Events.COMPLETED)
        held = find(*entries, kind=(nn.Module, Optimizer, Tensor), opaque=NOT_ENTERED)
        given = (x for entry in entries if isinstance(owner_of(entry), Metric) for x in entry[1])
        is_metric = any(isinstance(name, str) and name == metric for name in given)
        # The ranks' handlers may differ, and a sharded model's copy needs them all.
        votes = Group.world().gathered((bool(held), is_metric))
        self._may_change = any(holds for holds, _ in votes)
        self._may_fit = self._may_change and not votes[0][1]
        self._at_start = _fingerprints(model) if self._may_fit else {}
        self._old_score = evaluator.state.metrics.get(metric)
        self._copy: Any = None
        self._hooks, self._farthest = Hooks(), 0.0

    def after_last_batch(self) -> None:
        if self._copy is not None and self._evaluator.should_terminate:  # after its epoch's end
            return
        self.stop()
        if self._may_change:
            self._copy = exported(self._trainer, self.model)
        if self._may_fit:
            now = _fingerprints(self.model)
            self._swapped = {key for key in now if now[key] != self._at_start.get(key)}
            self._watch_calls()

    def stop(self) -> None:
        self._hooks.remove_all()

    def weights(self) -> Any:
        """The scored `state_dict`, on rank 0. Call this as the validation has completed."""
        if self._copy is None:
            return exported(self._trainer, self.model)
        if not self._may_fit:
            return self._copy
        own = torch.tensor([self._farthest, self._marks.distance(self._trained)])
        when_called, at_end = Group.world().maximum(own).tolist()
        if when_called > 10 * at_end:  # a swap back need not be exact
            raise ValueError(
                f"KeepBest cannot tell which weights gave {self._metric!r}: after the evaluator's "
                "last batch, a handler runs the model with other weights, and then swaps back. If "
                "those are the ones to keep, swap them in on the evaluator's Events.STARTED. If "
                f"not, set state.metrics[{self._metric!r}] before that handler."
            )
        swapped = Group.world().union(self._swapped)
        if at_end and not (when_called or swapped):  # they were swapped in before the evaluator ran
            return self._copy
        final = exported(self._trainer, self.model)
        final.update({key: self._copy[key] for key in swapped})
        return final

    def _watch_calls(self) -> None:
        """Until the score is set, note how far the weights are from the copy as the model runs."""
        self._trained: list[Tensor] = [p for p in self.model.parameters() if p.requires_grad]
        self._marks = WeightMarks(self._trained)
        state = self._evaluator.state  # a dry run, such as an average's, has another

        def note(module: nn.Module, inputs: object) -> None:
            if torch.compiler.is_compiling() or not is_observed():
                return
            score = state.metrics.get(self._metric)
            if self._evaluator.state is state and (score is None or score is self._old_score):
                self._farthest = max(self._farthest, self._marks.distance(self._trained))

        # A method such as `sample` calls the layers, and not the model.
        first_layer = next(filter(own_parameters, self.model.modules()), self.model)
        for module in {self.model, first_layer}:
            if not isinstance(module, ScriptModule):
                self._hooks.add(module.register_forward_pre_hook(note))


def exported(trainer: Engine, model: nn.Module) -> Any:
    network = next((n for n in networks(trainer) if unwrap(n.model) is unwrap(model)), None)
    return exported_weights(unwrap(model), network)


def _fingerprints(model: nn.Module) -> dict[str, int]:
    return {key: fingerprint(value) for key, value in bare_state_dict(model).items()}
