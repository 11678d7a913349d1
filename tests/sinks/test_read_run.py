import sys

import numpy as np
import pandas as pd
import pytest
import tensorboardX
import torch
import torch.nn.functional as F
import torch.utils.tensorboard
from hypothesis import given, settings
from hypothesis import strategies as st
from ignite.engine import Events, create_supervised_trainer
from ignite.handlers import TensorboardLogger
from ignite.metrics import Accuracy

import ignite_tb_ext as tb
from ignite_tb_ext.sinks.tensorboard import markdown
from tests.sinks.test_neighbours import train
from tests.support import Kill, batches, mlp, plain_loop, read_scalars, sgd, steps, values

pytestmark = pytest.mark.filterwarnings("error:read_run", "error:.*damaged")
WRITERS = [tensorboardX.SummaryWriter, torch.utils.tensorboard.SummaryWriter]


@pytest.mark.parametrize("split", [False, True])
def test_a_run_comes_back_as_a_memory_sink_had_it(split, sink, tmp_path):
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"accuracy": Accuracy()})
    tb.Validate(evaluator, batches()).attach(trainer)
    with tb.TensorBoardSink(tmp_path, split=split) as board:
        both = [sink, board]
        tb.Monitor(both, evaluator=evaluator, loss_every=2, histograms_every=4).attach(trainer)
        made = {"picture": torch.rand(3, 5, 7), "words": "| a <b>\n```\n  c", "rows": [{"a|": "*"}]}
        tb.Samples(both, lambda: made, every=4).attach(trainer)
        trainer.run(batches(), max_epochs=2)

    run = tb.read_run(tmp_path)
    assert isinstance(run, tb.MemorySink)
    assert run.scalars == {
        tag: [(step, np.float32(value)) for step, value in series]
        for tag, series in sink.scalars.items()
    }
    assert (run.configs, run.texts) == (sink.configs, sink.texts)
    np.testing.assert_equal(run.images, sink.images)
    for found, logged in (run.tables, sink.tables), (run.histograms, sink.histograms):
        found, logged = ({t: [(s, vars(v)) for s, v in d[t]] for t in d} for d in (found, logged))
        np.testing.assert_equal(found, logged)
        assert found


@settings(max_examples=200)
@given(st.text("ab \t|<>&#;`*_-\\1.é").filter(bool))
def test_text_and_cells_come_back_as_typed(text):
    assert markdown.cells_of(markdown.block(text)) is None
    assert markdown.text_of(markdown.block(text)) == text
    assert markdown.cells_of(markdown.table([text, "b"], [["", text]])) == [[text, "b"], ["", text]]


def test_an_abandoned_stretch_is_left_out_even_where_the_run_has_not_caught_up(tmp_path):
    for crash_at in (6, 5):
        with pytest.raises(Kill):
            train(tmp_path, tb.AutoResume(tmp_path / "saved", every=3), crash_at=crash_at)
    assert steps(tb.read_run(tmp_path).scalars["train/loss"]) == [1, 2, 3, 4]


@pytest.mark.parametrize("kind", WRITERS)
def test_other_writers_files_are_read(kind, tmp_path):
    numbers = torch.randn(1000, dtype=torch.float64)
    picture = np.random.randint(256, size=(3, 4, 5), dtype=np.uint8)
    with kind(str(tmp_path)) as writer:
        for step in range(4):
            writer.add_scalar("loss", step, step)
        writer.add_histogram("weights", numbers, 1)
        writer.add_image("picture", picture, 1)
        writer.add_text("note", "**Markdown**", 1)
    [first] = tmp_path.iterdir()  # in one second, torch's tenth file sorts before its ninth
    first.rename(tmp_path / "events.out.tfevents.0")
    with kind(str(tmp_path), purge_step=2) as writer:
        writer.add_scalar("loss", 20, 2)

    run = tb.read_run(tmp_path)
    assert run.scalars == {"loss": [(0, 0), (1, 1), (2, 20)]}
    assert run.texts == {"note": [(1, "**Markdown**")]}
    np.testing.assert_equal(run.images, {"picture": [(1, picture.transpose(1, 2, 0))]})
    [(_, histogram)] = run.histograms["weights"]
    assert (histogram.min, histogram.max) == (numbers.min(), numbers.max())
    np.testing.assert_equal(histogram.counts, np.histogram(numbers, histogram.edges)[0])


def test_scalars_that_are_stored_as_tensors_are_read_and_other_kinds_are_named(tmp_path):
    with torch.utils.tensorboard.SummaryWriter(tmp_path) as writer:
        writer.add_scalar("single", 0.5, 1, new_style=True)
        writer.add_scalar("double", 0.1, 1, new_style=True, double_precision=True)
        writer.add_pr_curve("curve", torch.ones(3), torch.rand(3), 1)
    with pytest.warns(UserWarning, match="leaves out 1 tags, such as curve"):
        assert tb.read_run(tmp_path).scalars == {"single": [(1, 0.5)], "double": [(1, 0.1)]}


@pytest.mark.parametrize("kind", WRITERS)
def test_the_sub_runs_of_add_scalars_and_add_hparams_are_read(kind, tmp_path):
    with kind(str(tmp_path)) as writer:
        writer.add_scalars("loss", {"a": 1, "b": 2}, 5)
        writer.add_hparams({"lr": 0.5, "name": "x"}, {"best": 3})
    run = tb.read_run(tmp_path)
    by_ending = sorted((tag.rpartition("/")[2], *values(s)) for tag, s in run.scalars.items())
    assert by_ending == [("best", 3), ("loss", 1), ("loss", 2)]
    assert list(run.configs.values()) == [[(0, {"lr": 0.5, "name": "x"})]]


def test_a_number_that_each_start_logs_at_step_0_is_no_second_run(tmp_path):
    for step in (1, 2):
        with tb.TensorBoardSink(tmp_path) as sink:
            sink.scalar("size", 195, 0)
            sink.scalar("a", 0, step)
    assert tb.read_run(tmp_path).scalars == {"size": [(0, 195)], "a": [(1, 0), (2, 0)]}


def test_ignites_logger_is_read(tmp_path):
    model, plain = mlp(), mlp()
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
    with TensorboardLogger(str(tmp_path)) as logger:
        logger.attach_output_handler(
            trainer, Events.ITERATION_COMPLETED, "train", output_transform=lambda x: {"loss": x}
        )
        trainer.run(batches())
    losses, _ = plain_loop(plain, sgd(plain), F.cross_entropy, batches())
    assert values(tb.read_run(tmp_path).scalars["train/loss"]) == losses


def three_points(folder):
    with tb.TensorBoardSink(folder) as sink:
        for step in (1, 2, 3):
            sink.scalar("a", step, step)
    (file,) = folder.iterdir()
    return file, file.read_bytes()


def test_a_file_that_is_torn_anywhere_gives_what_tensorboard_reads(tmp_path):
    file, whole = three_points(tmp_path)
    counts = set()
    for length in range(len(whole) + 1):
        file.write_bytes(whole[:length])
        found = tb.read_run(tmp_path).scalars
        assert found == read_scalars(tmp_path)
        counts.add(len(found.get("a", ())))
    assert counts == {0, 1, 2, 3}
    file.write_bytes(whole[:-9] + bytes(4096))
    assert steps(tb.read_run(tmp_path).scalars["a"]) == [1, 2]


def test_damage_in_the_middle_is_named(tmp_path):
    file, whole = three_points(tmp_path)
    file.write_bytes(whole[:-50] + bytes([whole[-50] ^ 1]) + whole[-49:])
    with pytest.warns(UserWarning, match="is damaged before byte"):
        assert steps(tb.read_run(tmp_path).scalars["a"]) == [1]


def test_of_two_runs_in_one_folder_the_latest_is_read_unless_another_is_named(tmp_path):
    three_points(tmp_path)
    with tb.TensorBoardSink(tmp_path) as sink:
        sink.scalar("a", 7, 1)
    assert tb.read_run(tmp_path).scalars == {"a": [(1, 7)]}
    assert tb.read_run(tmp_path, number=1).scalars == {"a": [(1, 1), (2, 2), (3, 3)]}
    with pytest.raises(ValueError, match="from 1 to 2"):
        tb.read_run(tmp_path, number=3)


@pytest.mark.parametrize("kind", [*WRITERS, tb.TensorBoardSink])
@pytest.mark.parametrize("jobs", [[(1, 3, 2, 5, 6, 4, 0)], [(2,), (4,), (3,)]], ids=str)
def test_points_whose_steps_are_out_of_order_are_all_read(jobs, kind, tmp_path):
    for number, job in enumerate(jobs):
        options = {"filename_suffix": str(number)} if kind in WRITERS else {}
        with kind(str(tmp_path), **options) as writer:
            for step in job:
                (writer.add_scalar if kind in WRITERS else writer.scalar)("late", step, step)
    assert tb.read_run(tmp_path).scalars == {"late": sorted((s, s) for job in jobs for s in job)}


def test_a_folder_without_a_run_is_refused(tmp_path):
    with pytest.raises(FileNotFoundError, match="holds no event files"):
        tb.read_run(tmp_path / "typo")


def test_a_url_is_read():
    with tb.TensorBoardSink("memory://read/run", split=True) as sink:
        sink.scalar("valid/a", 1, 2)
    assert tb.read_run("memory://read/run").scalars == {"valid/a": [(2, 1)]}


def test_the_dataframe_has_a_row_for_each_step(sink, monkeypatch):
    assert sink.to_dataframe().empty
    for tag, value, step in ("a", 1, 4), ("a", 2, 8), ("b", 3, 2), ("b", 4, 8), ("b", 5, 8):
        sink.scalar(tag, value, step)
    expected = {"step": [2, 4, 8], "a": [None, 1, 2], "b": [3, None, 5]}
    pd.testing.assert_frame_equal(sink.to_dataframe(), pd.DataFrame(expected).set_index("step"))
    monkeypatch.setitem(sys.modules, "pandas", None)
    with pytest.raises(ImportError, match="pip install pandas"):
        sink.to_dataframe()


@pytest.mark.parametrize("split", [False, True])
def test_a_run_may_have_the_name_of_a_split(split, tmp_path):
    for name in "train", "finetune":
        with tb.TensorBoardSink(tmp_path / name, split=split) as sink:
            sink.scalar("train/loss", len(name), 1)
    runs = tb.read_run(tmp_path)
    assert [runs[name].scalars["train/loss"] for name in ("train", "finetune")] == [
        [(1, 5)],
        [(1, 8)],
    ]
