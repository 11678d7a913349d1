"""A user's rule has the occasions and the evidence that the built-in ones have."""

from collections import defaultdict

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, mlp, sgd


class Smoothing(tb.Rule):
    code = "smoothing"
    occasions = ("step",)

    def examine(self, signals):
        for call in signals.named("cross_entropy"):
            if call.kwargs.get("label_smoothing", 0) > 0.5:
                yield tb.Finding.of("loss", "Smoothing is high.", "Lower it.", call.line)


def trainer_with(*rules, smoothing=0.0):
    def loss_fn(output, target):
        return F.cross_entropy(output, target, label_smoothing=smoothing)

    trainer = tb.create_trainer(model := mlp(), sgd(model), loss_fn)
    (doctor := tb.Doctor(every=2, rules=rules)).attach(trainer)
    return trainer, doctor, model


@pytest.mark.filterwarnings("ignore:Doctor")
@pytest.mark.parametrize(("smoothing", "count"), [(0.1, 0), (0.9, 1)])
def test_a_rule_reads_the_calls_of_a_watched_step(smoothing, count):
    trainer, doctor, _ = trainer_with(Smoothing(), smoothing=smoothing)
    trainer.run(batches(), max_epochs=2)
    found = [finding for finding in doctor.findings if finding.code == "smoothing"]
    assert [(f.iteration, f.where) for f in found] == [(2, "loss")] * count
    assert all(f"({__file__}:" in f.message and f.message.endswith("Lower it.") for f in found)


def test_preflight_takes_the_rule_too():
    trainer, _, _ = trainer_with(Smoothing(), smoothing=0.9)
    assert "smoothing" in [f.code for f in tb.preflight(trainer, batches())]
    assert "smoothing" not in [f.code for f in tb.preflight(trainer, batches(), ignore="smoothing")]


def test_a_rule_that_runs_the_model_changes_nothing():
    class Meddling(tb.Rule):
        code = "meddling"
        occasions = ("probe", "step", "examination")

        def examine(self, signals):
            seen.add(signals.occasion)
            for network in signals.live_networks:
                network.model.eval()(torch.randn(2, 4))
                next(network.model.parameters()).mul_(2)

    outcomes, seen = [], set()
    for rules in ([], [Meddling()]):
        torch.manual_seed(0)
        trainer, _, model = trainer_with(*rules)
        trainer.run(batches(), max_epochs=3)
        outcomes.append([model.state_dict(), model.training, torch.get_rng_state()])
    assert seen == set(Meddling.occasions)
    assert_identical(*outcomes)


def test_a_rules_memory_outlasts_a_restart(tmp_path):
    class Counting(tb.Rule):
        code = "counting"

        def examine(self, signals):
            signals.memory.own.setdefault("seen", []).append(signals.iteration)
            latest[:] = signals.memory.own["seen"]

    def crash():
        raise KeyboardInterrupt

    latest, data = [], batches([4] * 8)
    trainer, _, _ = trainer_with(Counting())
    tb.AutoResume(tmp_path, every=4).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_STARTED(once=6), crash)
    with pytest.raises(KeyboardInterrupt):
        trainer.run(data)
    trainer, _, _ = trainer_with(Counting())
    tb.AutoResume(tmp_path, every=4).attach(trainer)
    trainer.run(data)
    assert sorted(set(latest)) == [2, 4, 6, 8]


@pytest.mark.parametrize("occasions", ["step", ("steps",), ()])
def test_an_unknown_occasion_is_refused(occasions):
    (rule := Smoothing()).occasions = occasions
    with pytest.raises((TypeError, ValueError), match=r"occasions of .*'examination'"):
        tb.Doctor(rules=[rule])


def test_a_rule_that_asks_for_a_step_at_another_occasion_is_told_the_fix():
    (rule := Smoothing()).occasions = ("examination",)
    trainer, doctor, _ = trainer_with(rule)
    trainer.run(batches())
    assert "set occasions = ('step',)" in doctor.cannot_run["smoothing"]


@pytest.mark.parametrize("value", [{1}, [defaultdict(int)], object()])
def test_memory_that_a_checkpoint_would_not_give_back_is_refused(value, tmp_path):
    class Hoarding(tb.Rule):
        code = "hoarding"

        def examine(self, signals):
            signals.memory.own["kept"] = value

    trainer, _, _ = trainer_with(Hoarding())
    tb.AutoResume(tmp_path).attach(trainer)
    with pytest.warns(UserWarning, match=r"memory.own\['kept'\] holds a"):
        trainer.run(batches())
    assert list(tmp_path.glob("*.pt"))
