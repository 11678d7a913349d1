import pytest

from tests.contracts.scenario import Scenario


@pytest.fixture
def on_each_device(device, monkeypatch):
    monkeypatch.setattr(Scenario, "device", device)


@pytest.fixture(params=["stepper", pytest.param("adapter", marks=pytest.mark.slow)])
def on_each_engine(request, monkeypatch):
    """Also on Ignite's own trainer, unless the test's `row` cannot work there."""
    row = request.node.callspec.params.get("row")
    if request.param == "adapter" and row is not None and not row.adapter:
        pytest.skip("it needs a stepper")
    monkeypatch.setattr(Scenario, "engine", request.param)
