"""Checkpoints and logs behind a URL."""

import math
from pathlib import Path

import fsspec
import pytest
import torch.nn.functional as F
from ignite.engine import Events
from torch.distributed.fsdp import fully_shard

import ignite_tb_ext as tb
from ignite_tb_ext._distributed.shards import whole
from tests.object_store import Relay, options_for, seaweed
from tests.processes import on_ranks
from tests.resume.test_cost import adapted
from tests.resume.test_files import train
from tests.resume.test_signals import crash_at
from tests.support import Kill, assert_identical, batches, failing_on, mlp, read_scalars, sgd, steps

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("error:A resumed run", "error:Skipping")]


@pytest.fixture(scope="module")
def port(tmp_path_factory):
    with seaweed(tmp_path_factory.mktemp("s3")) as found:
        yield found


@pytest.fixture
def relay(port):
    with Relay(port) as made:
        yield made
        made.shutdown()


def checkpoints_in(url, port):
    store = fsspec.filesystem("s3", **options_for(port))
    return [int(name[-12:-3]) for name in store.ls(url, refresh=True) if name.endswith(".pt")]


def test_a_run_and_its_curves_go_on_from_the_store(port, tmp_path, monkeypatch):
    def go(place, crash=99, **options):
        model = mlp()
        trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
        with tb.TensorBoardSink(f"{place}/logs", split=True, **options) as sink:
            tb.LossLogger(sink, every=1).attach(trainer)
            tb.ModelArtifact(sink).attach(trainer)
            tb.AutoResume(f"{place}/saved", every=3, keep=2, **options).attach(trainer)
            crash_at(trainer, crash)
            trainer.run(batches(), max_epochs=3)
        return model

    monkeypatch.chdir(tmp_path)
    with pytest.raises(Kill):
        go("s3://runs/first", 9, storage_options=options_for(port))
    assert checkpoints_in("runs/first/saved", port) == [3, 6]
    model = go("s3://runs/first", storage_options=options_for(port))
    assert checkpoints_in("runs/first/saved", port) == [9, 12]
    assert list(tmp_path.iterdir()) == []

    assert_identical(model, go("local"))
    fsspec.filesystem("s3", **options_for(port)).get("runs/first/logs", "copy", recursive=True)
    assert read_scalars("copy/train") == read_scalars("local/logs/train") != {}
    assert [path.name for path in Path("copy/artifacts").glob("*/*")] == ["model.pt"]


@pytest.mark.parametrize("allowed", [0, 500_000], ids=["outage", "half an upload"])
def test_a_failure_warns_once_leaves_no_checkpoint_and_a_later_save_succeeds(allowed, relay):
    url, model, options = (
        f"s3://runs/cut-{allowed}",
        adapted(),
        options_for(relay.server_address[1]),
    )
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(url, every=2, max_background_bytes=0, storage_options=options).attach(trainer)
    trainer.on(Events.ITERATION_STARTED(once=4))(lambda: setattr(relay, "allowed", allowed))
    trainer.on(Events.ITERATION_STARTED(once=7))(lambda: setattr(relay, "allowed", math.inf))
    with pytest.warns(UserWarning, match="could not save iteration 4") as caught:
        trainer.run(batches(), max_epochs=2)
    assert sum("AutoResume" in str(each.message) for each in caught) == 1
    assert relay.cuts
    assert checkpoints_in(url, relay.target) == [2, 8]
    assert train(url, 3, adapted(), storage_options=options)[1] == [9, 10, 11, 12]


def test_a_store_that_is_down_at_the_start_is_not_taken_for_an_empty_one(relay):
    relay.allowed = 0
    with pytest.raises(OSError, match="Cannot write checkpoints to s3://runs/down"):
        train("s3://runs/down", storage_options=options_for(relay.server_address[1]))


def test_logs_from_an_outage_arrive_later(relay, tmp_path):
    options = options_for(relay.server_address[1])
    with tb.TensorBoardSink("s3://runs/late", storage_options=options) as sink:
        relay.allowed = 0
        sink.scalar("x", 1, 1)
        with pytest.warns(UserWarning, match="could not upload"):
            sink.flush()
        relay.allowed = math.inf
        sink.scalar("x", 2, 2)
    fsspec.filesystem("s3", **options).get("runs/late", str(tmp_path / "copy"), recursive=True)
    assert steps(read_scalars(tmp_path / "copy")["x"]) == [1, 2]


@failing_on("A resumed run|AutoResume")
def sharded_to_the_store(rank, folder, port):
    def go(place, epochs, **options):
        model, trained = train(
            place, epochs, fully_shard(mlp()), data=batches(seed=rank), **options
        )
        return list(map(whole, model.parameters())), trained[0]

    go("s3://runs/sharded", 1, storage_options=options_for(port))
    found, first = go("s3://runs/sharded", 2, storage_options=options_for(port))
    assert first == 5
    assert_identical(found, go(folder / "local", 2)[0])


def test_shards_go_to_the_store_too(port, tmp_path):
    assert on_ranks(sharded_to_the_store, tmp_path, port) == [0, 0]


def test_any_fsspec_url_will_do(tmp_path):
    url = f"memory://{tmp_path.name}"
    assert [train(url, epochs)[1][0] for epochs in (1, 2)] == [1, 5]
    with pytest.raises(ValueError, match="Pass it as a string"):
        tb.AutoResume(Path("s3://runs/first"))
