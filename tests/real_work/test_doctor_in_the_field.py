"""A quick part of `benchmarks/doctor/bugs.py`: ready models, and the trickiest scripts."""

import importlib
from pathlib import Path

import pytest

pytest.importorskip("transformers")
pytestmark = pytest.mark.slow

HEALTHY = [
    "reinforce",
    "dqn",
    "alternating_tasks",
    "curriculum",
    "rare_expert",
    "bert_unused_pooler",
    "prefix_language_model",
    "lstm_carried_state",
    "full_batch_gcn",
    "clip_like",
    "monte_carlo_dropout",
    "evaluates_on_both_sets",
]
BUGS = [
    "view_for_permute",
    "layers_in_plain_list",
    "labels_not_shifted",
    "labels_shifted_twice",
    "bf16_updates_round_away",
    "training_in_eval_mode",
    "accumulated_gradients_cleared",
    "scaled_gradients_clipped",
    "raw_pixel_values",
    "mask_flipped_apart",
    "classes_numbered_per_split",
    "target_among_features",
    "plateau_in_wrong_mode",
    "lambda_returns_rate",
    "cosine_length_in_epochs",
]


@pytest.fixture
def benchmark(monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parents[2])
    return importlib.import_module("benchmarks.doctor.bugs")


@pytest.mark.parametrize("name", HEALTHY)
def test_a_healthy_script_gets_no_finding(name, benchmark):
    outcome = benchmark.run(benchmark.load("picked-tuning")[name])
    # That one goes by the clock, and so by what else the machine is doing.
    assert [finding for finding in outcome.findings if finding.code != "data_starved"] == []
    assert "raised" not in outcome.report


@pytest.mark.parametrize("name", BUGS)
def test_the_report_leads_with_the_cause(name, benchmark):
    outcome = benchmark.run(benchmark.load("picked-tuning")[name], True)
    assert outcome.report.splitlines()[1].startswith(f"- {benchmark.CAUSES[name][0]} in ")
