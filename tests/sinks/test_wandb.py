"""Real offline runs, read back from their files."""

import html
import json
import math
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
import wandb
from ignite.engine import Engine, Events
from ignite.handlers import WandBLogger
from ignite.metrics import Loss
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext import WandbSink, views
from ignite_tb_ext.sinks.wandb.values import legal_name
from tests.support import batches, mlp, plain_loop, sgd, steps
from tests.wandb_run import offline_run, quiet_settings, read_run

pytestmark = pytest.mark.filterwarnings("error:.*([cC]ould not|private name)")
LOSS = nn.CrossEntropyLoss()


def logging_trainer(sink):
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), LOSS)
    tb.LossLogger(sink, every=1).attach(trainer)
    return trainer, model


def test_every_kind_of_one_iteration_arrives_in_one_row(tmp_path):
    values, pixels = torch.randn(5000), torch.randint(256, (3, 64, 70), dtype=torch.uint8)
    text = "<b>a</b> & | `b`\n猫"
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        sink.scalar("train/loss", 0.1, 7)
        sink.histogram("model/weights/0.bias", values, 7)
        sink.image("images/one", pixels, 7)
        sink.text("note", text, 7)
        sink.table("words", [{"word": text, "count": 2}], 7)
    saved = read_run(tmp_path)

    (row,) = saved.rows
    assert saved.series("train/loss") == [(7, 0.1)]
    histogram = row["model/weights/0.bias"]
    expected, _ = np.histogram(values.double().numpy(), histogram["bins"])
    assert histogram["values"] == expected.tolist()
    assert sum(histogram["values"]) == 5000
    np.testing.assert_array_equal(saved.pixels(row["images/one"]), pixels.permute(1, 2, 0))
    assert html.escape(text) in (saved.files / row["note"]["path"]).read_text("utf-8")
    assert saved.tables("words") == [(7, {"word": [text], "count": [2]})]


def test_monitor_gives_the_plain_loops_losses_and_validation_on_one_axis(tmp_path):
    reference, model = mlp(), mlp()
    losses, _ = plain_loop(reference, sgd(reference), LOSS, batches() * 2)
    trainer = tb.create_trainer(model, sgd(model), LOSS)
    evaluator = tb.create_evaluator(model, {"loss": Loss(LOSS)})
    tb.Validate(evaluator, batches()).attach(trainer)
    with offline_run(tmp_path):
        tb.Monitor(WandbSink(), evaluator=evaluator, loss_every=1, histograms_every=4).attach(
            trainer
        )
        tb.ModelGraph(WandbSink()).attach(trainer)
        trainer.run(batches(), max_epochs=2)
    saved = read_run(tmp_path)

    assert saved.series("train/loss") == list(enumerate(losses, 1))
    assert (
        steps(saved.series("valid/loss")) == steps(saved.series("model/weights/0.bias")) == [4, 8]
    )
    assert saved.config["batch_size"] == 8
    assert b"Linear" in (saved.files / "graph.pb").read_bytes()


def test_late_repeated_and_resumed_steps_are_all_kept(tmp_path):
    logged = [(5, 1.0), (9, 2.0), (3, 3.0), (3, 4.0), (9, 5.0)]
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        for step, value in logged:
            sink.scalar("x", value, step)
    assert read_run(tmp_path).series("x") == logged


def test_a_resumed_trainer_continues_the_axis_in_a_new_run(tmp_path):
    with offline_run(tmp_path) as run:
        trainer, _ = logging_trainer(WandbSink(run))
        trainer.load_state_dict({"iteration": 40, "epoch_length": 4, "max_epochs": 11})
        trainer.run(batches())
    assert steps(read_run(tmp_path).series("train/loss")) == [41, 42, 43, 44]


@pytest.mark.parametrize(
    "options", [{}, {"commit": False}, {"step": "iteration"}, {"step": "epoch"}]
)
def test_the_users_own_rows_are_kept(options, tmp_path):
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        trainer, _ = logging_trainer(sink)

        @trainer.on(Events.EPOCH_COMPLETED)
        def log_own():
            sink.scalar("back", 0, 0)  # more rows than there are iterations
            sink.flush()
            step = {"step": getattr(trainer.state, options["step"])} if "step" in options else {}
            wandb.log({"mine": trainer.state.epoch}, **options | step)
            wandb.log({"too": trainer.state.epoch}, **options | step)

        trainer.run(batches(), max_epochs=3)
    saved = read_run(tmp_path)

    assert steps(saved.series("train/loss")) == list(range(1, 13))
    for key in ("mine", "too"):
        assert [value for _, value in saved.series(key)] == [1, 2, 3]
        if "step" in options:
            expected = {"iteration": [4, 8, 12], "epoch": [1, 2, 3]}[options["step"]]
            assert steps(saved.series(key)) == expected
        else:
            assert key not in saved.axes


def test_without_the_sinks_wrapper_wandb_would_drop_a_stepped_row(tmp_path):
    with offline_run(tmp_path) as run:
        for _ in range(3):
            run.log({"as_a_sink_would": 0})
        run.log({"mine": 1}, step=1)
    assert read_run(tmp_path).series("mine") == []


def test_an_axis_that_the_user_defines_after_the_first_row_stays(tmp_path):
    with offline_run(tmp_path) as run, WandbSink(run):
        run.log({"mine": 1, "epoch": 10}, step=1)
        run.define_metric("mine", step_metric="epoch")
        run.log({"mine": 2, "epoch": 20}, step=2)
    assert read_run(tmp_path).series("mine") == [(10, 1), (20, 2)]


@pytest.mark.parametrize("name", ["valid/*", "valid/loss", "*"])
@pytest.mark.parametrize("when", ["before the sink", "after the sink", "after a row"])
def test_the_users_summary_rule_holds(name, when, tmp_path):
    with offline_run(tmp_path) as run:
        if when == "before the sink":
            run.define_metric(name, summary="min")
        with WandbSink(run) as sink:
            if when == "after the sink":
                wandb.define_metric(name, summary="min")
            for step, value in enumerate([3, 1, 2], 1):
                sink.scalar("valid/loss", value, step)
                sink.flush()
                if (when, step) == ("after a row", 1):
                    run.define_metric(name, summary="min")
        assert dict(run.summary["valid/loss"]) == {"min": 1}
    assert read_run(tmp_path).series("valid/loss") == [(1, 3), (2, 1), (3, 2)]


@pytest.mark.parametrize("overtaken", [False, True])
def test_a_summary_rule_holds_from_the_first_row_for_the_sink_and_the_user(overtaken, tmp_path):
    with offline_run(tmp_path) as run:
        run.define_metric("valid/*", summary="max")
        with WandbSink(run) as sink:
            for step, value in zip([10, 20, 30], [3, 1, 2], strict=True):
                for _ in range(12 if overtaken else 1):
                    sink.scalar("valid/loss", value, step)
                sink.flush()
                run.log({"valid/mine": value}, step=step)
        assert [run.summary[key]["max"] for key in ("valid/loss", "valid/mine")] == [3, 3]
    assert read_run(tmp_path).series("valid/mine") == [(10, 3), (20, 1), (30, 2)]


@pytest.mark.parametrize("name", ["valid/*", "valid/loss"])
@pytest.mark.parametrize("when", ["before the sink", "after the sink", "after a row"])
def test_the_users_axis_holds(name, when, tmp_path):
    with offline_run(tmp_path) as run:
        run.log({"epoch": 2, "long": "x" * 50_000})  # the definition is not in the first block
        if when == "before the sink":
            run.define_metric(name, step_metric="epoch")
        with WandbSink(run) as sink:
            if when == "after a row":
                sink.scalar("valid/loss", 1, 4)
                sink.flush()
            if when != "before the sink":
                run.define_metric(name, step_metric="epoch")
            run.log({"epoch": 3})
            sink.scalar("valid/loss", 0.5, 8)
            sink.scalar("train/loss", 0.5, 8)
        assert not any("ignite" in key for key in run.summary.keys())  # noqa: SIM118
    saved = read_run(tmp_path)
    assert (saved.axes["valid/loss"], saved.rows[-1]["epoch"]) == ("epoch", 3)
    assert saved.series("train/loss") == [(8, 0.5)]


def test_an_earlier_axis_holds_for_the_users_own_stepped_rows(tmp_path):
    with offline_run(tmp_path) as run:
        run.define_metric("mine", step_metric="epoch", summary="min")
        run.log({"mine": 1, "epoch": 10})
        with WandbSink(run):
            run.log({"mine": 2, "epoch": 20}, step=0)
        assert run.summary["mine"]["min"] == 1
    assert read_run(tmp_path).series("mine") == [(10, 1), (20, 2)]


def test_a_name_goes_before_a_pattern_as_it_does_without_a_sink(tmp_path):
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        run.define_metric("valid/accuracy", summary="max")
        run.define_metric("valid/*", summary="min")
        for step, value in enumerate([2, 1, 3, 2]):
            sink.scalar("valid/accuracy", value, step)
        sink.flush()
        assert dict(run.summary["valid/accuracy"]) == {"max": 3}


def test_no_row_and_no_summary_is_too_long_to_upload(tmp_path):
    limit = wandb.util.MAX_LINE_BYTES
    histogram = tb.functional.histogram(torch.randn(5000) ** 3)
    tags = [f"model/weights/{layer}.weight" for layer in range(2400)]
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        sink.write(tb.ScalarRecord("train/loss", 7, 0.5))
        for tag in tags:
            sink.write(tb.HistogramRecord(tag, 7, histogram))
        sink.flush()
        summary = json.dumps(run.summary._as_dict())  # `dict` would fetch it for each key
    saved = read_run(tmp_path)

    sizes = [len(json.dumps(row, separators=",:")) for row in saved.rows]
    assert max(sizes) < limit < sum(sizes)
    assert len(summary) < limit
    assert json.loads(summary)["train/loss"] == 0.5
    assert saved.series("train/loss") == [(7, 0.5)]
    assert all(steps(saved.series(tag)) == [7] for tag in tags)


def test_a_resumed_run_keeps_the_users_first_stepped_row(tmp_path):
    with offline_run(tmp_path) as run:
        for _ in range(50):
            run.log({"earlier": 0})
        run._local_step = 0  # as after resume=, which needs a server: only the service counts on
        with WandbSink(run) as sink:
            for step in (50, 51, 200):
                sink.scalar("train/loss", 0, step)
                sink.flush()
                run.log({"mine": 1}, step=step)
    assert steps(read_run(tmp_path).series("mine")) == [50, 51, 200]


def hide_from_the_package(monkeypatch, names):
    """As if they had been renamed: wandb's own code still finds them."""

    def get(run, name):
        if name in names and sys._getframe(1).f_globals["__name__"].startswith("ignite_tb_ext"):
            raise AttributeError(name)
        return object.__getattribute__(run, name)

    monkeypatch.setattr(wandb.Run, "__getattribute__", get)


@pytest.mark.parametrize(
    ("names", "advice"),
    [
        (["_log"], "without step="),
        (["_teardown_hooks"], "close the sink before"),
        (["_metric_callback"], "call define_metric before"),
        (["_telemetry_obj"], "call define_metric after"),
        (["_is_finished"], "finished run"),
        (["_log_artifact"], "as an output"),
        (["_log", "_teardown_hooks", "_metric_callback"], "close the sink.*without step="),
    ],
)
def test_a_missing_private_name_costs_one_warning(names, advice, tmp_path, monkeypatch):
    hide_from_the_package(monkeypatch, names)
    (data := tmp_path / "data.csv").write_text("1")
    with (  # noqa: PT031
        pytest.warns(UserWarning, match=advice) as caught,
        offline_run(tmp_path) as run,
        WandbSink(run) as sink,
        WandbSink(run),
    ):
        logging_trainer(sink)[0].run(batches())
        for name in ("first", "second"):
            tb.log_dataset(data, name, sink=sink)
    saved = read_run(tmp_path)

    assert sum("private name" in str(warning.message) for warning in caught) == 1
    assert steps(saved.series("train/loss")) == [1, 2, 3, 4]
    assert [artifact.name for artifact in saved.artifacts] == ["first", "second"]


def test_ignites_logger_and_its_own_handlers_work_beside_the_sink(tmp_path):
    with WandBLogger(dir=tmp_path, settings=quiet_settings()) as logger:
        trainer, _ = logging_trainer(WandbSink(logger))
        logger.attach_output_handler(
            trainer, Events.ITERATION_COMPLETED, "theirs", output_transform=lambda x: {"loss": x}
        )
        trainer.run(batches(), max_epochs=10)
    saved = read_run(tmp_path)
    assert saved.series("theirs/loss") == saved.series("train/loss")
    assert len(saved.series("train/loss")) == 40


def test_nothing_is_lost_when_training_raises_inside_the_run(tmp_path):
    def fail():
        for step in range(20):
            sink.histogram("slow", torch.rand(200_000), step)
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt), offline_run(tmp_path) as run:  # noqa: PT012
        trainer, _ = logging_trainer(sink := WandbSink(run))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=4), fail)
        trainer.run(batches())
    saved = read_run(tmp_path)

    assert steps(saved.series("train/loss")) == [1, 2, 3]
    assert steps(saved.series("slow")) == list(range(20))
    assert (saved.exit_code, sink.dropped) == (1, 0)


@pytest.mark.slow
def test_nothing_is_lost_when_the_process_dies_with_run_and_sink_open(tmp_path):
    script = f"""
import torch, wandb
from ignite_tb_ext import WandbSink
from tests.wandb_run import quiet_settings
wandb.init(dir={str(tmp_path)!r}, settings=quiet_settings())
sink = WandbSink()
for step in range(20):
    sink.histogram("h", torch.rand(200_000), step)
sink.image("last", torch.rand(8, 8), 20)
1 / 0
"""
    root = Path(__file__).parents[2]
    # With a service of its own, as a script has.
    env = {name: value for name, value in os.environ.items() if name != "WANDB_SERVICE"}
    command = [sys.executable, "-c", script]
    done = subprocess.run(command, cwd=root, env=env, capture_output=True, text=True)
    assert "ZeroDivisionError" in done.stderr
    saved = read_run(tmp_path)
    assert steps(saved.series("h") + saved.series("last")) == list(range(21))


def test_closing_the_sink_leaves_the_run_open(tmp_path):
    with offline_run(tmp_path) as run:
        WandbSink(run).close()
        run.log({"after": 1})
    assert read_run(tmp_path).series("after") == [(0, 1)]


def test_a_missing_or_finished_run_is_refused(tmp_path):
    with pytest.raises(RuntimeError, match=r"none is active. Call wandb\.init\(\)"):
        WandbSink()
    with pytest.raises(TypeError, match=r"wandb\.init\(project"):
        WandbSink("my-project")
    with offline_run(tmp_path) as run:
        trainer, _ = logging_trainer(WandbSink(run))
    with pytest.raises(RuntimeError, match="this one is finished"):
        WandbSink(run)
    with pytest.raises(RuntimeError, match="its run is finished"):
        trainer.run(batches())


def test_finishing_the_run_in_mid_training_warns_and_training_goes_on(tmp_path):
    with offline_run(tmp_path) as run:
        trainer, _ = logging_trainer(WandbSink(run))
        trainer.add_event_handler(Events.ITERATION_STARTED(once=3), lambda: run.finish())
        with pytest.warns(UserWarning, match="its run is finished") as caught:
            trainer.run(batches())
    assert sum("finished" in str(each.message) for each in caught) == 1
    assert trainer.state.iteration == 4
    assert steps(read_run(tmp_path).series("train/loss")) == [1, 2]


def test_other_ranks_need_no_run(monkeypatch, tmp_path):
    monkeypatch.setenv("WORLD_SIZE", "2")
    monkeypatch.setenv("RANK", "1")
    with WandbSink() as sink:
        sink.scalar("x", 1, 1)
        sink.file("absent", tmp_path / "absent", 1)
    assert (sink.dropped, wandb.run) == (0, None)


def test_a_disabled_run_takes_everything(tmp_path, monkeypatch):
    monkeypatch.setattr(wandb, "run", None)  # a disabled run stays the active one when it ends
    (tmp_path / "data.csv").write_text("1")
    trainer = Engine(lambda engine, batch: None)
    with wandb.init(mode="disabled") as run, WandbSink(run) as sink:
        tb.RunConfig(sink).attach(trainer)
        tb.DatasetArtifact(sink, tmp_path).attach(trainer)
        trainer.run([1])
        sink.image("x", torch.rand(4, 4), 1)
    assert sink.dropped == 0


def test_values_that_wandb_cannot_draw_as_they_are(tmp_path):
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        sink.scalar("nan", math.nan, 1)
        sink.scalar("inf", -math.inf, 1)
        for tag, values in {"zeros": torch.zeros(3), "ones": torch.ones(4), "empty": []}.items():
            sink.histogram(tag, values, 1)
        sink.table("mixed", [{"x": 1.5, "y": [1]}, {"x": math.nan, "y": "a"}, {"y": []}], 1)
        sink.table("no rows", [], 1)
    saved = read_run(tmp_path)

    (row,) = saved.rows
    assert math.isnan(row["nan"])
    assert row["inf"] == -math.inf
    for tag, value, count in [("zeros", 0, 3), ("ones", 1, 4), ("empty", 0, 0)]:
        low, high = row[tag]["bins"]
        assert low < value < high
        assert row[tag]["values"] == [count]
    assert saved.tables("mixed") == [(1, {"x": [1.5, "nan", None], "y": [[1], "a", []]})]
    assert saved.tables("no rows") == [(1, {})]


def test_tags_that_wandb_reserves_or_refuses_still_arrive(tmp_path):
    reserved = ["iteration", "_step", "_runtime", "_timestamp", "_wandb"]
    awkward = ["top@5 / 猫", "../up", "/root", "x" * 300 + "a", "x" * 300 + "b", "a*b"]
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        for tag in reserved:
            sink.scalar(tag, -1, 2)
        for at, tag in enumerate(awkward):
            sink.table(tag, [{"at": at}], 3)
            sink.image(tag, torch.rand(4, 4), 4)
    saved = read_run(tmp_path)

    assert [saved.series(f"logged/{tag}") for tag in reserved] == [[(2, -1)]] * 5
    keys = [key for key in saved.axes if not key.startswith("logged/")]
    assert [steps(saved.series(key)) for key in keys] == [[3, 4]] * len(awkward)
    assert keys[0] == awkward[0]


def test_one_bad_value_does_not_take_its_row_with_it(tmp_path):
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        Path(run.dir, "media").write_text("a file where W&B wants a folder")
        sink.scalar("kept", 1, 1)
        with pytest.warns(UserWarning, match="could not write 'lost'"):  # noqa: PT031
            sink.image("lost", torch.rand(4, 4), 1)
            sink.flush()
    assert read_run(tmp_path).series("kept") == [(1, 1)]
    assert sink.dropped == 1


def test_masks_are_interactive_up_to_255_classes_and_drawn_beyond(tmp_path):
    indices = torch.arange(256).view(16, 16)
    names = [f"<{index}>" for index in range(300)]
    many = views.Mask(names).show(torch.tensor([[1, 257]]))
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        sink.table("t", [{"few": views.Mask(names[:255]).show(indices), "many": many}], 1)
    [(_, table)] = read_run(tmp_path).tables("t")

    (few,), (drawn,) = table["few"], table["many"]
    np.testing.assert_array_equal(few["masks"]["few"], indices)
    assert few["classes"] == {**dict(enumerate(names[:255])), 255: "ignored"}
    assert "masks" not in drawn
    assert drawn["pixels"][0, 0].tolist() != drawn["pixels"][0, 1].tolist()


def test_a_file_may_be_deleted_once_it_is_logged(tmp_path):
    path = tmp_path / "vocab.txt"
    path.write_text("cat")
    metadata = {"inf": math.inf} | {f"k{index}": index for index in range(150)}
    with offline_run(tmp_path) as run, WandbSink(run) as sink:
        sink.file("my files/vocab", path, 1, metadata=metadata, description="words")
        path.unlink()
    (artifact,) = read_run(tmp_path).artifacts

    assert (artifact.name, artifact.type, artifact.description) == (
        "my-files-vocab",
        "file",
        "words",
    )
    assert artifact.files["vocab.txt"].read_text() == "cat"
    assert artifact.metadata.pop("more") | artifact.metadata == metadata | {"inf": "inf"}


def test_made_names_are_legal_and_stay_apart():
    names = ["ok_1.0-a", "a b:c/d", "猫", "犬", "???", "x" * 200 + "a", "x" * 200 + "b", "end\n"]
    legal = [legal_name(name) for name in names]
    assert [wandb.Artifact(name, "model").name for name in legal] == legal
    assert legal[:2] == ["ok_1.0-a", "a-b-c-d"]
    assert len(set(legal)) == len(names)


def test_a_dry_run_leaves_no_trace_in_the_steps_own_logs(tmp_path, sink):
    optimizer, losses = sgd(model := mlp()), []
    scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, 0.1, total_steps=4)

    def step(engine, batch):
        optimizer.zero_grad()
        (loss := LOSS(model(batch[0]), batch[1])).backward()
        optimizer.step()
        scheduler.step()
        losses.append(loss.item())
        wandb.log({"mine": loss.item()}, step=engine.state.iteration)
        sink.scalar("mine", loss.item(), engine.state.iteration)
        file.write("line\n")

    with offline_run(tmp_path), (tmp_path / "own.txt").open("w") as file:
        tb.lr_find(trainer := Engine(step), batches(), steps=10, end_lr=0.1)
        trainer.run(batches())
    assert read_run(tmp_path).series("mine") == sink.scalars["mine"] == [*enumerate(losses, 1)]
    assert (tmp_path / "own.txt").read_text() == "line\n" * 4
