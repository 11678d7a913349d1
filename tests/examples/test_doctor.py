import re

import pytest

from tests.examples import scripts
from tests.support import read_events

pytestmark = pytest.mark.slow


def test_each_mistake_is_named_and_the_healthy_run_is_left_alone(tmp_path):
    result = scripts.run("doctor.py", "--log-dir", "log", cwd=tmp_path)
    assert "Warning" not in result.stderr
    said = {
        name: set(re.findall(r"^  (\w+) in '(.*?)' at", text, re.MULTILINE))
        for name, text in re.findall(r"^(\w+):\n((?:  .*\n)+)", result.stdout, re.MULTILINE)
    }
    assert said["healthy"] == set()
    assert said["missing_pixel"] == {("non_finite", "input")}
    assert ("diverging", "model") in said["learning_rate_too_high"]
    assert said["learning_rate_too_low"] == {("tiny_updates", "model")}
    assert ("saturated_units", "tanh") in said["pixels_not_normalised"]
    assert ("not_in_optimizer", "head") in said["head_replaced_after_the_optimizer_was_made"]

    tags = read_events(tmp_path / "log" / "pixels_not_normalised").Tags()
    assert any(tag.startswith("doctor/saturated_units") for tag in tags["tensors"])
    assert "model/activations/tanh/saturated_share" in tags["scalars"]
