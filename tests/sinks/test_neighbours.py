"""`TensorBoardSink` beside other writers and other runs."""

import pytest
import tensorboardX
import torch.nn.functional as F
import torch.utils.tensorboard
from ignite.engine import Events
from ignite.handlers import TensorboardLogger

import ignite_tb_ext as tb
from tests.support import Kill, batches, mlp, read_scalars, sgd, steps
from tests.tensorboard_server import curve, serving, wait_until

pytestmark = pytest.mark.filterwarnings("error:.*another writer")


def kill():
    raise Kill


def train(where, *handlers, crash_at=None, start=0, logger=tb.Monitor, **options):
    """Eight iterations, with a loss at each."""
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    trainer.load_state_dict({"iteration": start, "epoch_length": 4, "max_epochs": 2})

    trainer.on(Events.ITERATION_STARTED(once=crash_at or 99))(kill)
    with tb.TensorBoardSink(where, **options) as sink:
        every = {"loss_every" if logger is tb.Monitor else "every": 1}
        for handler in (logger(sink, **every), *handlers):
            handler.attach(trainer)
        trainer.run(batches())


@pytest.mark.parametrize(
    "kind", [tensorboardX.SummaryWriter, torch.utils.tensorboard.SummaryWriter, TensorboardLogger]
)
def test_a_users_writer_keeps_its_folder_and_stays_open(kind, tmp_path):
    theirs = kind(str(tmp_path))
    writer = getattr(theirs, "writer", theirs)
    with tb.TensorBoardSink(theirs) as sink:
        sink.scalar("ours", 1, 1)
    assert writer.file_writer is not None
    writer.add_scalar("theirs", 2, 2)
    theirs.close()
    assert read_scalars(tmp_path) == {"theirs": [(2, 2)]}
    assert read_scalars(tmp_path / "ignite_tb_ext") == {"ours": [(1, 1)]}
    assert tb.read_run(tmp_path).scalars == {"ours": [(1, 1)], "theirs": [(2, 2)]}


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["--load_fast=true", "--load_fast=false"])
def test_a_live_server_follows_both_and_forgets_only_our_abandoned_points(loader, tmp_path):
    theirs = torch.utils.tensorboard.SummaryWriter(tmp_path / "run")
    mine = []

    def log_and_see():
        mine.append((100 + len(mine), 1))
        theirs.add_scalar("mine", 1, mine[-1][0])
        theirs.flush()
        wait_until(lambda: curve(address, "run", "mine") == mine)

    def wait_for_losses(count):
        expected = list(range(1, count + 1))
        wait_until(lambda: steps(curve(address, "run/ignite_tb_ext", "train/loss")) == expected)

    with serving(tmp_path, loader) as address:
        log_and_see()
        with pytest.raises(Kill):
            train(theirs, tb.AutoResume(tmp_path / "saved", every=3), crash_at=6)
        wait_for_losses(5)
        log_and_see()
        train(theirs, tb.AutoResume(tmp_path / "saved", every=3))
        wait_for_losses(8)
        log_and_see()
    theirs.close()


def test_a_writer_in_the_sinks_own_folder_is_named_and_never_purged(tmp_path):
    with torch.utils.tensorboard.SummaryWriter(tmp_path) as theirs:
        theirs.add_scalar("mine", 1, 100)
    with pytest.warns(UserWarning, match="another writer.*Pass that writer to TensorBoardSink"):
        train(tmp_path, tb.AutoResume(tmp_path / "saved"))
    assert read_scalars(tmp_path)["mine"] == [(100, 1)]


def losses_in(folder):
    """As TensorBoard's reader has them, with or without `split`."""
    is_split = (folder / "train").is_dir()
    return (
        read_scalars(folder / "train")["loss"] if is_split else read_scalars(folder)["train/loss"]
    )


@pytest.mark.parametrize("split", [False, True])
@pytest.mark.parametrize("logger", [tb.Monitor, tb.LossLogger])
def test_each_further_run_in_one_folder_gets_a_sub_run(logger, split, tmp_path, capsys):
    train(tmp_path, logger=logger, split=split)
    files = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    for _ in range(2):
        train(tmp_path, logger=logger, split=split)
    assert f"This one goes to {tmp_path / 'run-3'}" in capsys.readouterr().out
    assert files == {
        p: p.read_bytes() for p in tmp_path.rglob("*") if p.is_file() and "run-" not in str(p)
    }
    assert losses_in(tmp_path) == losses_in(tmp_path / "run-2") == losses_in(tmp_path / "run-3")


def test_a_resumed_run_goes_back_to_its_own_with_what_it_has_logged_before_it_started(tmp_path):
    def go(name, crash_at=None):
        trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
        trainer.on(Events.ITERATION_STARTED(once=crash_at or 99))(kill)
        with tb.TensorBoardSink(tmp_path / "logs") as sink:
            sink.scalar(f"before/{name}", crash_at or 0, 0)
            sink.flush()
            tb.LossLogger(sink, every=1).attach(trainer)
            tb.AutoResume(tmp_path / name, every=3).attach(trainer)
            trainer.run(batches(), max_epochs=2)

    for name in "ab":
        with pytest.raises(Kill):
            go(name, crash_at=6)
    go("a")
    first, second = read_scalars(tmp_path / "logs"), read_scalars(tmp_path / "logs" / "run-2")
    assert (steps(first["train/loss"]), steps(second["train/loss"])) == (
        [*range(1, 9)],
        [*range(1, 6)],
    )
    assert (first["before/a"], second["before/b"]) == ([(0, 6), (0, 0)], [(0, 6)])
    assert ("before/b" in first, "before/a" in second) == (False, False)


@pytest.mark.parametrize("used", ["a", "b"])
def test_two_folders_of_one_name_each_go_back_to_their_own_run(used, tmp_path):
    def go(crash_at=99):
        trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
        trainer.on(Events.ITERATION_STARTED(once=crash_at))(kill)
        with (
            tb.TensorBoardSink(tmp_path / "a/logs") as a,
            tb.TensorBoardSink(tmp_path / "b/logs") as b,
        ):
            tb.LossLogger([a, b], every=1).attach(trainer)
            tb.AutoResume(tmp_path / "saved", every=3).attach(trainer)
            trainer.run(batches(), max_epochs=2)

    with tb.TensorBoardSink(tmp_path / used / "logs") as sink:
        sink.scalar("train/loss", 9.0, 5)
    earlier = losses_in(tmp_path / used / "logs")
    with pytest.raises(Kill):
        go(crash_at=6)
    go()
    assert losses_in(tmp_path / used / "logs") == earlier
    other = tmp_path / ("b" if used == "a" else "a") / "logs"
    assert losses_in(tmp_path / used / "logs/run-2") == losses_in(other) != earlier


def test_each_trainer_that_logs_to_one_sink_gets_a_run_and_a_restart_hides_neither(tmp_path):
    for _ in range(2):
        with tb.TensorBoardSink(tmp_path) as sink:
            for epochs in (1, 2):
                trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
                tb.LossLogger(sink, every=1).attach(trainer)
                tb.ModelArtifact(sink).attach(trainer)
                tb.AutoResume(tmp_path / f"stage-{epochs}").attach(trainer)
                trainer.run(batches(), max_epochs=epochs)
    assert [len(losses_in(folder)) for folder in (tmp_path, tmp_path / "run-2")] == [4, 8]
    models = sorted(str(path.parent.relative_to(tmp_path)) for path in tmp_path.rglob("model.pt"))
    assert models == ["artifacts/model-4", "run-2/artifacts/model-8"]


def test_without_a_trainer_a_curve_that_starts_again_is_a_new_run(tmp_path):
    for curve_steps in [(0, 1, 2, 1, 2), (0, 1, 2)]:
        with tb.TensorBoardSink(tmp_path) as sink:
            for step in curve_steps:
                sink.scalar("a", 0, step)
    found = [steps(read_scalars(tmp_path / name)["a"]) for name in ("", "run-2", "run-3")]
    assert found == [[0, 1, 2], [1, 2], [0, 1, 2]]


@pytest.mark.slow
@pytest.mark.parametrize("loader", ["--load_fast=true", "--load_fast=false"])
def test_an_abandoned_point_is_hidden_even_if_its_tag_never_comes_again(loader, tmp_path):
    with tb.TensorBoardSink(tmp_path) as sink:
        for tag, step in ("alarm", 5), ("once", 12), ("alarm", 15), ("late", 8), ("loss", 15):
            sink.scalar(tag, 1, step)
    with tb.TensorBoardSink(tmp_path) as sink:
        sink.rewind(10)
        sink.scalar("loss", 1, 20)
    with serving(tmp_path, loader) as address:
        wait_until(lambda: steps(curve(address, ".", "loss")) == [20])
        shown = [steps(curve(address, ".", tag)) for tag in ("alarm", "once", "late")]
    assert shown == [[5], [], [8]]
    (aside,) = tmp_path.glob("*abandoned*")
    (tmp_path / "aside").mkdir()
    aside.rename(tmp_path / "aside" / "events.out.tfevents.1")
    assert read_scalars(tmp_path / "aside") == {
        "once": [(12, 1)],
        "alarm": [(15, 1)],
        "loss": [(15, 1)],
    }


def test_a_resume_by_hand_and_a_later_evaluation_go_on_in_the_same_run(tmp_path):
    with pytest.raises(Kill):
        train(tmp_path, crash_at=7)
    train(tmp_path, start=4)
    with tb.TensorBoardSink(tmp_path) as sink:
        sink.scalar("test/accuracy", 1, 1)
    run = tb.read_run(tmp_path)
    assert steps(run.scalars["train/loss"]) == list(range(1, 9))
    assert run.scalars["test/accuracy"] == [(1, 1)]


def test_many_records_at_step_0_do_not_hide_a_run(tmp_path):
    with tb.TensorBoardSink(tmp_path) as sink:
        for number in range(210):
            sink.histogram(f"first/{number}", torch.ones(2), 0)
        sink.scalar("train/loss", 9.0, 1)
    train(tmp_path, logger=tb.LossLogger)
    assert losses_in(tmp_path) == [(1, 9.0)]
    assert len(losses_in(tmp_path / "run-2")) == 8
