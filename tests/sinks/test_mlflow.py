"""Against a real `mlflow server` on loopback, behind a relay that a test can cut."""

import json
import math
import os
import random
import socket
import subprocess
import sys
import time
import urllib.request
import warnings
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from ignite_tb_ext.sinks.mlflow import sink as sink_module
from tests.object_store import Relay
from tests.support import Kill, batches, decode_png, mlp, sgd

os.environ["MLFLOW_DISABLE_TELEMETRY"] = "true"
pytestmark = pytest.mark.slow


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    pytest.importorskip("mlflow")
    folder = tmp_path_factory.mktemp("mlflow")
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    command = [sys.executable, "-m", "mlflow", "server", "--host=127.0.0.1", f"--port={port}"]
    command += ["--workers=1", f"--backend-store-uri=sqlite:///{folder}/runs.db"]
    quiet = {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_DISABLE_TELEMETRY": "true"}
    with (folder / "log").open("w") as log:
        server = subprocess.Popen(
            command,
            cwd=folder,
            env=os.environ | quiet,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
    try:
        direct, deadline = (
            urllib.request.build_opener(urllib.request.ProxyHandler({})),
            time.time() + 240,
        )
        while True:
            try:
                direct.open(f"http://127.0.0.1:{port}/health", timeout=5).close()
                break
            except OSError:
                assert server.poll() is None, (folder / "log").read_text()
                assert time.time() < deadline
                time.sleep(0.3)
        yield port
    finally:
        os.killpg(server.pid, 9)
        server.wait()


class Tracked:
    def __init__(self, port):
        import mlflow

        self.uri = f"http://127.0.0.1:{port}"
        self.client = mlflow.MlflowClient(self.uri)
        self.id = self.client.create_run("0").info.run_id

    def sink(self, uri=None):
        return tb.MlflowSink(self.id, tracking_uri=uri or self.uri)

    def curves(self):
        history = {key: self.client.get_metric_history(self.id, key) for key in self.data.metrics}
        return {key: sorted((p.step, p.value) for p in points) for key, points in history.items()}

    @property
    def data(self):
        return self.client.get_run(self.id).data

    def files(self, folder):
        root = Path(self.client.download_artifacts(self.id, "", str(folder)))
        return {str(p.relative_to(root)): p for p in root.rglob("*") if p.is_file()}


@pytest.fixture
def run(port, monkeypatch):
    monkeypatch.setenv("NO_PROXY", "127.0.0.1")
    return Tracked(port)


def train(sinks, *handlers, at=None):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    pictures = tb.Samples(sinks, lambda: torch.zeros(1, 1, 4, 4), every=4)
    for handler in (tb.Monitor(sinks, loss_every=1, stats_every=2), pictures, *handlers):
        handler.attach(trainer)
    trainer.on(Events.ITERATION_STARTED)(lambda: (at or {}).get(trainer.state.iteration, int)())
    trainer.run(batches(), max_epochs=3)


def test_the_active_run_gets_every_kind_of_record(run, tmp_path):
    import mlflow

    picture = np.random.default_rng(0).integers(256, size=(4, 5, 3), dtype=np.uint8)
    (tmp_path / "model.pt").write_bytes(b"weights")
    mlflow.set_tracking_uri(run.uri)
    try:
        with mlflow.start_run(run.id), tb.MlflowSink() as sink, tb.MemorySink() as memory:
            train([sink, memory], tb.RunConfig(sink, {"note": "first", "api_key": "sesame"}))
            for one in (sink, memory):
                one.image("look", torch.tensor(picture).permute(2, 0, 1), 1)
            sink.text("said", "<b>=1</b>", 2)
            sink.table("rows", [{"n": 1, "picture": picture}, {"n": 2, "picture": picture}], 3)
            tb.log_model(tmp_path / "model.pt", metadata={"score": 1}, sink=sink)
            (tmp_path / "model.pt").write_bytes(b"replaced")
    finally:
        mlflow.set_tracking_uri(None)

    assert sink.dropped == 0
    assert run.curves() == dict(memory.scalars)
    params, files = run.data.params, run.files(tmp_path / "got")
    assert (
        params["note"],
        params["api_key"],
        params["networks.model.optimizers.0.groups.0.lr"],
    ) == ("first", "***", "0.1")
    [look] = (
        path for name, path in files.items() if "look+step+1+" in name and name.endswith("png")
    )
    assert (decode_png(look.read_bytes()) == memory.images["look"][0][1]).all()
    assert files["text/said/2.txt"].read_text() == "<b>=1</b>"
    assert [row[0] for row in json.loads(files["tables/rows/3.json"].read_text())["data"]] == [1, 2]
    assert files["artifacts/model/model.pt"].read_bytes() == b"weights"


def test_records_beyond_mlflows_limits_arrive(run):
    tags = ["top@5", "top#5", "top_5", "x" * 300, "x" * 301, "../up", "a//b/", "猫"]
    config = {f"key {n}?": n for n in range(250)} | {"long": "y" * 7000}
    with run.sink() as sink:
        for step in range(2500):
            sink.scalar("many", step, step)
        for value, tag in enumerate(tags):
            sink.scalar(tag, value, 1)
        sink.scalar("nan", math.nan, 1)
        tb.RunConfig(sink, config).attach(
            trainer := tb.create_trainer(m := mlp(), sgd(m), F.cross_entropy)
        )
        trainer.run(batches())

    curves = run.curves()
    assert sink.dropped == 0
    assert curves.pop("many") == [(step, step) for step in range(2500)]
    assert math.isnan(curves.pop("nan")[0][1])
    assert sorted(points[0][1] for points in curves.values()) == list(range(len(tags)))
    assert sum(key.startswith("key ") for key in run.data.params) == 250


def test_after_a_restart_nothing_is_there_twice(run, tmp_path):
    def crash():
        raise Kill

    with pytest.raises(Kill), run.sink() as sink:
        train(sink, tb.AutoResume(tmp_path / "saved", every=3), at={6: crash})
    with run.sink() as sink:
        train(sink, tb.AutoResume(tmp_path / "saved", every=3))
    train(memory := tb.MemorySink())

    curves = run.curves()
    assert curves.keys() == memory.scalars.keys()
    for tag, points in memory.scalars.items():
        keep = 1 if tag.startswith("throughput/") else 2
        assert [point[:keep] for point in curves[tag]] == [point[:keep] for point in points]
    assert sum(name.endswith(".png") for name in run.files(tmp_path / "got")) == 3


def test_an_outage_in_mid_run_loses_nothing_and_changes_nothing(run, port, monkeypatch):
    monkeypatch.setattr(sink_module, "_FLUSH_SECONDS", 1.0)
    memory, state = tb.MemorySink(), random.getstate()
    with Relay(port) as relay, run.sink(f"http://127.0.0.1:{relay.server_address[1]}") as sink:
        with pytest.warns(UserWarning, match="waiting for its server"):
            train([sink, memory], at={5: lambda: setattr(relay, "allowed", 0)})
        assert len(memory.scalars["train/loss"]) == 12 > len(run.curves().get("train/loss", ()))
        relay.allowed = math.inf
    assert (run.curves(), sink.dropped) == (dict(memory.scalars), 0)
    assert random.getstate() == state


def test_what_the_server_refuses_is_counted_and_said_once(run):
    with warnings.catch_warnings(record=True) as caught, run.sink() as sink:
        warnings.simplefilter("always")
        run.client.delete_run(run.id)
        for step in range(3):
            sink.scalar("a", 1, step)
            sink.flush()
    assert sink.dropped == 3
    assert sum("could not write" in str(warning.message) for warning in caught) == 1


def test_without_a_run_it_names_the_fix(port):
    with pytest.raises(RuntimeError, match=r"mlflow.start_run\(\)"):
        tb.MlflowSink()


def test_each_fold_of_one_run_keeps_its_model_and_its_settings(run, tmp_path):
    with run.sink() as sink:
        for fold in range(3):
            trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
            tb.RunConfig(sink, {"fold": fold}).attach(trainer)
            tb.ModelArtifact(sink).attach(trainer)
            trainer.run(batches())
    assert sorted(v for k, v in run.data.params.items() if k.startswith("fold")) == ["0", "1", "2"]
    assert sum(name.endswith("model.pt") for name in run.files(tmp_path)) == 3


def test_parameters_that_the_script_logs_too_lose_no_config(run, tmp_path):
    settings = {"amp": False, "resume": None, "device": "auto"}
    with run.sink() as sink:
        for key, value in settings.items():
            run.client.log_param(run.id, key, value)
        train(sink, tb.RunConfig(sink, {"amp": False, "resume": None}))
    found = {
        key: value for key, value in run.data.params.items() if key.startswith(tuple(settings))
    }
    assert found == {key: str(value) for key, value in settings.items()} | {
        "device.from_step_1": "cpu"
    }
    assert "config.json" in run.files(tmp_path)


def test_a_tag_that_the_store_refuses_takes_no_other_with_it(tmp_path, monkeypatch):
    mlflow = pytest.importorskip("mlflow")
    monkeypatch.setenv("MLFLOW_ALLOW_FILE_STORE", "true")
    client = mlflow.MlflowClient(uri := (tmp_path / "runs").as_uri())
    run_id = client.create_run(client.create_experiment("folder")).info.run_id
    sink = tb.MlflowSink(run_id, tracking_uri=uri)
    for tag in ("lr", "lr/0", "loss"):  # a file and a folder of one name
        sink.scalar(tag, 1, 1)
    with pytest.warns(UserWarning, match="'lr/0'"):
        sink.close()
    assert [len(client.get_metric_history(run_id, key)) for key in ("lr", "loss")] == [1, 1]
    assert sink.dropped == 1


def test_two_texts_of_one_tag_and_step_are_both_kept(run):
    with run.sink() as sink:
        sink.text("note", "one", 1)
        sink.text("note", "two", 1)
    files = run.client.list_artifacts(run.id, "text/note")
    assert sorted(file.path for file in files) == ["text/note/1-2.txt", "text/note/1.txt"]
