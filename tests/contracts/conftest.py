import pytest

from tests.contracts.scenario import Scenario


@pytest.fixture
def on_each_device(device, monkeypatch):
    monkeypatch.setattr(Scenario, "device", device)
