import argparse
import dataclasses
import enum
import json
import threading
from collections import UserDict
from functools import partial
from pathlib import Path

import ignite
import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers import EarlyStopping
from torch import nn
from torch.utils.data import DataLoader, Subset
from torchvision import transforms
from torchvision.datasets import FakeData

import ignite_tb_ext as tb
from ignite_tb_ext import RunConfig
from tests.sinks.test_tables import page_of
from tests.support import batches, mlp, sgd
from tests.wandb_run import offline_run, read_run

pytestmark = pytest.mark.filterwarnings("error:.*[cC]ould not")
LOSS = nn.CrossEntropyLoss()


def simple_trainer():
    model = mlp()
    return tb.create_trainer(model, sgd(model), LOSS)


def config_of(sink, trainer, data=None):
    trainer.run(batches() if data is None else data, max_epochs=2)
    [(step, config)] = sink.configs["config"]
    assert step == 1
    return config


def test_the_run_is_described_alike_in_wandb_and_tensorboard(sink, tmp_path):
    model = nn.Sequential(nn.Flatten(), nn.Linear(12, 5).requires_grad_(False), nn.Linear(5, 3))
    groups = [{"params": [model[2].weight]}, {"params": [model[2].bias], "lr": 0.5}]
    optimizer = torch.optim.Adam(groups, lr=0.25)
    trainer = tb.create_trainer(model, optimizer, LOSS)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1)
    trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: scheduler.step())
    trainer.add_event_handler(Events.EPOCH_COMPLETED(every=9), EarlyStopping(7, len, trainer))
    tb.GradientClipping(1.5).attach(trainer)
    steps = [transforms.ToTensor(), transforms.Normalize(0.5, 0.25), lambda x: x]
    data = Subset(FakeData(20, (3, 2, 2), 3, transforms.Compose(steps)), range(10))
    with offline_run(tmp_path), tb.TensorBoardSink(tmp_path / "tb") as board:
        RunConfig([sink, board, tb.WandbSink()], {"note": "<b>|`"}).attach(trainer)
        config = config_of(sink, trainer, DataLoader(data, 4))

    assert read_run(tmp_path).config == config | {"set_by_ignite_tb_ext": sorted(config)}
    assert json.loads(page_of(tmp_path / "tb", "config/json").text) == config
    assert config["handlers"]["GradientClipping"]["max_norm"] == 1.5
    assert config["handlers"]["EarlyStopping"]["patience"] == 7
    network = config["networks"]["model"]
    assert (network["parameters"], network["trainable_parameters"]) == (83, 18)
    assert network["frozen_layers"] == ["1"]
    (described,) = network["optimizers"]
    assert described["class"] == "Adam"
    assert [(g["lr"], g["parameters"]) for g in described["groups"]] == [(0.25, 15), (0.5, 3)]
    assert config["dataset"] == {
        "class": "Subset",
        "size": 10,
        "transforms": ["ToTensor()", "Normalize(mean=0.5, std=0.25, inplace=False)", "<lambda>"],
    }
    keys = ("input_shapes", "batch_size", "batches_per_epoch", "device", "world_size", "note")
    assert [config[key] for key in keys] == [[[4, 3, 2, 2]], 4, 3, "cpu", 1, "<b>|`"]
    assert config["versions"]["ignite"] == ignite.__version__


def test_no_batch_is_drawn_and_no_length_is_needed(sink):
    trainer, seen = Engine(lambda engine, batch: seen.append(batch)), []
    RunConfig(sink).attach(trainer)
    data = [(torch.zeros(2, 3), torch.zeros(2, 5), index) for index in range(3)]
    trainer.run(iter(data))

    config = sink.configs["config"][0][1]
    assert [batch[-1] for batch in seen] == [0, 1, 2]
    assert config["input_shapes"] == [[2, 3], [2, 5]]
    assert (config["batch_size"], config["batches_per_epoch"]) == (2, None)


def test_an_engine_without_step_events_is_told_its_model(sink):
    model = mlp()
    trainer = create_supervised_trainer(model, optimizer := sgd(model), LOSS)
    RunConfig(sink, model=model, optimizer=optimizer).attach(trainer)
    network = config_of(sink, trainer)["networks"]["model"]
    assert (network["parameters"], network["optimizers"][0]["class"]) == (67, "SGD")


@dataclasses.dataclass
class Settings:
    rate: float
    folder: Path


@pytest.mark.parametrize("form", [dict, Settings, argparse.Namespace])
def test_the_users_settings_may_come_in_three_forms(form, sink):
    RunConfig(sink, form(rate=0.1, folder=Path("data"))).attach(trainer := simple_trainer())
    config = config_of(sink, trainer)
    assert (config["rate"], config["folder"]) == (0.1, "data")


def test_what_cannot_be_serialised_becomes_its_name(sink):
    cycle = []
    cycle.append(cycle)
    pairs = [
        (threading.Thread(), "Thread"),
        (torch.relu, "relu"),
        (partial(mlp, 3), "mlp"),
        (nn.ReLU, "ReLU"),
        (mlp(), "Sequential"),
        (cycle, ["list"]),
        (torch.zeros(50, 50), "Tensor[50, 50]"),
        (torch.zeros(2, device="meta"), "Tensor"),
        (torch.bfloat16, "torch.bfloat16"),
        (enum.Enum("Mode", "FAST").FAST, "FAST"),
        (float("nan"), "nan"),
        (np.float32(0.5), 0.5),
        ({(1, 2): {"b", "a"}}, {"[1, 2]": ["a", "b"]}),
    ]
    RunConfig(sink, {"all": [given for given, _ in pairs]}).attach(trainer := simple_trainer())
    assert config_of(sink, trainer)["all"] == [shown for _, shown in pairs]


def test_nobodys_value_is_overwritten(tmp_path):
    trainer = simple_trainer()
    with offline_run(tmp_path, config={"device": "auto", "rate": 0.1, "max_epochs": 1}):
        RunConfig(tb.WandbSink(), {"batch_size": 64, "rate": 0.1}).attach(trainer)
        trainer.run(batches())
        trainer.run(batches())
    config = read_run(tmp_path).config
    assert (config["device"], config["batch_size"], config["rate"]) == ("auto", 64, 0.1)
    assert config["observed"] == {"device": "cpu", "batch_size": 8}


@pytest.mark.parametrize("order", [1, -1])
def test_monitors_config_gives_way_to_the_users_in_the_sinks_that_they_share(order, sink):
    trainer, other = simple_trainer(), tb.MemorySink()
    for handler in [tb.Monitor([sink, other]), RunConfig(sink, {"mine": 1})][::order]:
        handler.attach(trainer)
    config = config_of(sink, trainer)
    [(_, monitors)] = other.configs["config"]
    assert config == monitors | {"mine": 1}
    assert "mine" not in monitors


def test_a_continued_run_is_not_described_again(sink):
    RunConfig(sink).attach(trainer := simple_trainer())
    trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda: trainer.terminate())
    trainer.run(batches(), max_epochs=2)
    config_of(sink, trainer)
    assert trainer.state.iteration == 8


def test_handlers_of_one_class_are_all_there_and_their_data_is_not_spelled_out(sink):
    trainer = simple_trainer()
    for data in (batches([2] * 40), batches([2])):
        tb.Validate(tb.create_evaluator(mlp()), data).attach(trainer)
    RunConfig(sink).attach(trainer)
    handlers = config_of(sink, trainer)["handlers"]
    assert [handlers[key]["data"] for key in ("Validate", "Validate 2")] == [
        "list of 1",
        "list of 40",
    ]


def test_a_config_without_fields_is_refused(sink):
    with pytest.raises(TypeError, match="dict, a dataclass or an argparse namespace"):
        RunConfig(sink, mlp())


def test_the_users_settings_may_be_wandbs_own_config(sink, tmp_path):
    trainer = simple_trainer()
    with offline_run(tmp_path, config={"fold": 3}) as run:
        RunConfig([sink, tb.WandbSink()], run.config).attach(trainer)
        assert config_of(sink, trainer)["fold"] == 3
    assert "observed" not in read_run(tmp_path).config


def test_a_resumed_wandb_run_has_the_settings_in_force(tmp_path):
    """Online, it comes back with its earlier config, for which `config=` stands here."""

    def start(name, earlier, max_norm, settings):
        (tmp_path / name).mkdir()
        with offline_run(tmp_path / name, config=earlier):
            tb.GradientClipping(max_norm).attach(trainer := simple_trainer())
            RunConfig(tb.WandbSink(), settings).attach(trainer)
            trainer.run(batches())
        return read_run(tmp_path / name).config

    first = start("first", {"fold": 3}, 1.25, {"rate": 0.1, "batch_size": 64, "fold": 4})
    second = start("second", first, 7.5, {"rate": 0.2})
    assert first["observed"] == {"batch_size": 8, "fold": 4}
    assert second["handlers"]["GradientClipping"]["max_norm"] == 7.5
    assert [second[key] for key in ("rate", "batch_size", "fold", "observed")] == [0.2, 8, 3, None]


def test_a_reduction_is_recorded_only_where_the_loss_states_it(sink):
    def total(prediction, target):
        return nn.functional.cross_entropy(prediction, target, reduction="sum")

    for loss_fn in (total, nn.CrossEntropyLoss(reduction="sum")):
        trainer = tb.create_trainer(model := mlp(), sgd(model), loss_fn)
        RunConfig(sink).attach(trainer)
        trainer.run(batches())
    [own], [torchs] = (config["losses"] for _, config in sink.configs["config"])
    assert (own, "reduction=sum" in torchs) == ("total", True)


def test_a_value_that_a_lazy_config_cannot_resolve_takes_no_other_with_it(sink):
    class Lazy(UserDict):
        def __getitem__(self, key):
            return super().__getitem__(key) or 1 / 0

    RunConfig(sink, Lazy(net=Lazy(depth=18, classes=None), path=None)).attach(
        trainer := simple_trainer()
    )
    config = config_of(sink, trainer)
    assert (config["net"], config["path"]) == ({"depth": 18, "classes": "???"}, "???")


@pytest.mark.parametrize("is_scripts", [False, True])
def test_a_schedulers_settings_are_recorded_and_its_count_is_not(is_scripts, sink):
    trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
    scheduler = torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 2], 0.5)
    if is_scripts:
        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: scheduler.step())
    else:
        tb.Schedule(scheduler).attach(trainer)
    tb.RunConfig(sink).attach(trainer)
    trainer.run(batches())
    [(_, config)] = sink.configs["config"]
    assert config["schedulers"] == ["MultiStepLR(milestones=[2, 3], gamma=0.5)"]
