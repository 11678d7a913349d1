"""The examples in the docstrings run, and print what they say."""

import doctest
import importlib
import pkgutil

import pytest
import torch
from ignite.engine import Engine, Events
from ignite.metrics import Loss
from torch.utils.data import DataLoader, TensorDataset

import ignite_tb_ext as library

MODULES = [each.name for each in pkgutil.walk_packages(library.__path__, "ignite_tb_ext.")]


def namespace():
    """What every example may take for granted: a tiny classifier, and four batches of eight."""
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 3)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loss_fn = torch.nn.CrossEntropyLoss()
    return {
        **{name: getattr(library, name) for name in library.__all__},
        "torch": torch,
        "Engine": Engine,
        "Events": Events,
        "model": model,
        "optimizer": optimizer,
        "loss_fn": loss_fn,
        "loader": DataLoader(TensorDataset(torch.randn(32, 4), torch.arange(32) % 3), batch_size=8),
        "trainer": library.create_trainer(model, optimizer, loss_fn),
        "evaluator": library.create_evaluator(model, {"loss": Loss(loss_fn)}),
        "sink": library.MemorySink(),
    }


@pytest.mark.parametrize("name", MODULES)
def test_examples_run(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    module = importlib.import_module(name)
    runner = doctest.DocTestRunner(optionflags=doctest.NORMALIZE_WHITESPACE | doctest.ELLIPSIS)
    for test in doctest.DocTestFinder().find(module):
        if test.examples:
            test.globs = vars(module) | namespace()
            runner.run(test)
    assert runner.failures == 0


def test_every_public_handler_has_an_example():
    public = [getattr(library, name) for name in library.__all__]
    handlers = [each for each in public if hasattr(each, "attach")]
    assert [each.__name__ for each in handlers if ">>>" not in (each.__doc__ or "")] == []
