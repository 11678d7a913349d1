import gc
import os
import subprocess
import sys
import warnings
import weakref
from collections import Counter
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator
from scipy.stats import chisquare
from torch import nn
from torch.nn.utils.rnn import pack_sequence
from torch.utils.data import BatchSampler, DataLoader, RandomSampler, TensorDataset
from torchvision.transforms import Normalize

import ignite_tb_ext as tb
from ignite_tb_ext import MemorySink, PredictionTable, Validate, create_evaluator, views
from ignite_tb_ext.observe.support.table_rows import Choice
from tests.support import CountOperations, batches, joined, mlp, read_events, sgd, steps
from tests.wandb_run import offline_run, quiet_settings, read_run

pytestmark = pytest.mark.filterwarnings("error:.*[cC]ould not")
TAG = "valid/predictions"
ABC = ["a", "b", "c"]


def numbered(count, batch_size, device="cpu"):
    """Sample i has the input i, and the target 10 i."""
    values = torch.arange(count, dtype=torch.float32, device=device)
    return list(zip(values.split(batch_size), (10 * values).split(batch_size), strict=True))


def evaluated(sink, data, input=None, target=None, evaluator=None, **options):
    evaluator = evaluator or create_evaluator(nn.Identity())
    views_ = input or views.Number(), target or views.Number()
    PredictionTable(sink, *views_, **options).attach(evaluator)
    evaluator.run(data)
    return sink.tables[TAG][-1][1]


def echo():
    """An evaluator that is not this library's, and predicts its targets."""
    return Engine(lambda engine, batch: (batch[-1], batch[-1]))


def training(sink, classes=ABC, **options):
    model = mlp()
    trainer = tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss())
    evaluator = create_evaluator(model)
    table = PredictionTable(sink, views.Tabular(), views.Label(classes), n=5, **options)
    table.attach(evaluator)
    return model, trainer, evaluator, table


def test_one_table_of_the_last_evaluation_from_no_extra_forward_pass(sink):
    model, trainer, evaluator, _ = training(sink)
    Validate(evaluator, batches(seed=2), every_epochs=2).attach(trainer)
    outputs = []
    model.register_forward_hook(lambda module, x, y: outputs.append(y.detach()))
    trainer.run(batches(), max_epochs=5)

    [(step, table)] = sink.tables[TAG]
    assert (step, len(outputs)) == (16, (5 + 2) * 4)
    x, y = (part[table["index"]] for part in joined(batches(seed=2)))
    chances = torch.cat(outputs[-8:-4]).softmax(1)[table["index"]]
    assert table["x3"] == x[:, 3].tolist()
    assert table["target"] == [ABC[index] for index in y]
    assert table["prediction"] == [ABC[index] for index in chances.argmax(1)]
    assert table["confidence"] == pytest.approx(chances.amax(1).tolist())


def test_each_evaluation_shows_the_same_samples(sink):
    _, trainer, evaluator, _ = training(sink, each_evaluation=True)
    Validate(evaluator, batches()).attach(trainer)
    trainer.run(batches(), max_epochs=2)

    (first_step, first), (second_step, second) = sink.tables[TAG]
    assert (first_step, second_step) == (4, 8)
    assert first["x0"] == second["x0"]
    assert first["confidence"] != second["confidence"]


@pytest.mark.parametrize("skip_completed", [False, True])
def test_a_terminated_run_has_its_table(skip_completed, sink):
    _, trainer, evaluator, _ = training(sink)
    Validate(evaluator, batches()).attach(trainer)
    trainer.on(Events.ITERATION_COMPLETED(once=10))(lambda: trainer.terminate(skip_completed))
    trainer.run(batches(), max_epochs=9)
    assert steps(sink.tables[TAG]) == [8]


def test_an_evaluator_that_the_user_runs_during_and_after_training(sink):
    model = mlp()
    trainer, evaluator = Engine(lambda engine, batch: None), create_supervised_evaluator(model)
    PredictionTable(sink, views.Tabular(), views.Label(ABC), trainer).attach(evaluator)
    trainer.on(Events.EPOCH_COMPLETED | Events.COMPLETED)(lambda: evaluator.run(batches()))
    trainer.run(batches(), max_epochs=2)
    assert steps(sink.tables[TAG]) == [8]
    evaluator.run(batches())
    assert steps(sink.tables[TAG]) == [8, 8]


def test_the_choice_depends_on_the_seed_and_not_on_batches_or_a_known_length(sink, device):
    table = evaluated(sink, numbered(200, 7, device), n=9)
    assert len(table.rows) == 9
    assert table["input"] == table["prediction"] == table["index"]
    assert table["target"] == [10 * index for index in table["index"]]
    assert evaluated(sink, iter(numbered(200, 64)), n=9).rows == table.rows
    assert evaluated(sink, numbered(200, 7), n=9, seed=-1).rows != table.rows


def test_every_sample_is_as_likely_to_be_chosen():
    counts = Counter(
        index for seed in range(2000) for index in Choice(4, seed, None).among(range(20))
    )
    assert chisquare([counts[index] for index in range(20)]).pvalue > 0.01


def test_fewer_samples_than_n_are_all_shown(sink):
    assert evaluated(sink, numbered(5, 2))["index"] == [0, 1, 2, 3, 4]


def test_the_users_indices_come_in_their_order_and_missing_ones_are_named(sink):
    with pytest.warns(UserWarning, match=r"leaves out the indices \[99\]"):
        table = evaluated(sink, numbered(20, 3), indices=np.array([17, 0, 99, 4]), n=1)
    assert table["input"] == [17, 0, 4]


def test_indices_are_those_of_the_data_set_where_the_sampler_tells(sink):
    loader = DataLoader(TensorDataset(*joined(numbered(20, 20))), 3, sampler=range(19, 0, -2))
    assert evaluated(sink, loader, indices=[3, 17])["input"] == [3, 17]


@pytest.mark.filterwarnings("error")
def test_a_shuffled_loader_shows_the_same_samples_as_one_in_order(sink):
    data = TensorDataset(*joined(numbered(20, 20)))
    in_order = evaluated(MemorySink(), DataLoader(data, 3), n=5)
    assert evaluated(sink, DataLoader(data, 3, shuffle=True), n=5).rows == in_order.rows


def test_the_sampler_inside_a_batch_sampler_counts_too(sink):
    data = TensorDataset(*joined(numbered(20, 20)))
    table = evaluated(sink, DataLoader(data, batch_sampler=BatchSampler([9, 4, 7], 2, False)))
    assert table["index"] == table["input"] == [4, 7, 9]
    drawn = BatchSampler(RandomSampler(data, replacement=True), 2, False)
    with pytest.warns(UserWarning, match="shuffle=False"):
        evaluated(sink, DataLoader(data, batch_sampler=drawn))


@pytest.mark.parametrize(
    ("kind", "argument", "shape"), [(views.Mask, ABC, [3, 2, 2]), (views.Text, None, [2, 3])]
)
def test_a_subclass_of_a_view_gets_the_whole_prediction(kind, argument, shape, sink):
    class Shape(kind):
        def show_prediction(self, value):
            return list(value.shape)

    data = [(torch.rand(1, *shape), torch.zeros(1, *shape[1:], dtype=torch.int64))]
    assert evaluated(sink, data, target=Shape(argument))["prediction"] == [shape]


def test_only_n_rows_are_held_and_none_is_read_or_keeps_its_batch_alive(sink):
    class Spy(views.Mask):
        def compact_prediction(self, prediction):
            kept.append(weakref.ref(prediction._base))
            return super().compact_prediction(prediction)

    kept = []
    data = [(torch.rand(16, 3, 8, 8), torch.zeros(16, 8, 8).long()) for _ in range(20)]
    trainer, evaluator = Engine(lambda engine, batch: None), create_evaluator(nn.Tanh())
    table = PredictionTable(sink, views.Image(), Spy(ABC), n=4)
    table.attach(evaluator)
    Validate(evaluator, data).attach(trainer)
    counter, states = CountOperations(), []
    evaluator.on(Events.STARTED)(lambda: counter.__enter__())
    trainer.on(Events.EPOCH_COMPLETED)(lambda: counter.__exit__(None, None, None))
    trainer.on(Events.COMPLETED)(lambda: states.append(table._waiting[1]))
    trainer.run([0])

    assert counter.reads == 0
    held = sum(part.untyped_storage().nbytes() for row in states[0].values() for part in row)
    assert held == 4 * 64 * (3 * 4 + 8 + 4)  # of the scores, only the winning class
    gc.collect()
    assert sum(batch() is not None for batch in kept) <= 16  # the last, which the engine holds
    assert len(kept) < 40


def test_a_batch_that_is_reused_in_place_does_not_change_the_rows(sink):
    def reused():
        x, y = np.zeros(2), torch.zeros(2)
        for start in (0, 2):
            x[:], y[:] = [start, start + 1], start
            yield x, y

    table = evaluated(sink, reused(), evaluator=echo())
    assert (table["input"], table["target"]) == ([0, 1, 2, 3], [0, 0, 2, 2])


@pytest.mark.parametrize("size", [1, 2, 3])
def test_collated_strings_and_several_inputs_are_taken_apart(size, sink):
    texts = [(f"t{index}", index) for index in range(5)]
    table = evaluated(sink, DataLoader(texts, size), views.Text(), evaluator=echo())
    assert table["input"] == [text for text, _ in texts]

    pairs = [((torch.tensor([i]), torch.tensor([i + 0.5, -i])), i) for i in range(5)]
    table = evaluated(sink, DataLoader(pairs, size), views.Tabular(ABC), evaluator=echo())
    assert [row[:3] for row in table.rows] == [[i, i + 0.5, -i] for i in range(5)]


def test_a_list_of_images_is_not_taken_for_parts_when_channels_match_the_batch(sink):
    images = [torch.full((3, 2, 2 + i), i, dtype=torch.uint8) for i in range(7)]
    data = [(images[:4], torch.zeros(4)), (images[4:], torch.zeros(3))]
    table = evaluated(sink, data, views.Image(), evaluator=echo())
    assert [cell.shape for cell in table["input"]] == [(2, 2 + i, 3) for i in range(7)]


def test_dataframes_dicts_and_packed_sequences_are_taken_apart(sink):
    frame = pd.DataFrame({"rooms": [2, 3], "area": [5.5, 7.0], "town": ["x", "y"]}, index=[9, 4])
    table = evaluated(sink, [(frame, pd.Series([1, 0]))], views.Tabular(), evaluator=echo())
    assert table.rows == [[2, 5.5, "x", 1, 1, 0], [3, 7.0, "y", 0, 0, 1]]

    ids = [torch.tensor([1]), torch.tensor([2, 3])]
    for x in (pack_sequence(ids, enforce_sorted=False), {"ids": ids, "shared": None}):
        table = evaluated(sink, [(x, torch.zeros(2))], views.Text(), evaluator=echo())
        assert table["input"] == ["1", "2 3"]


def test_inputs_are_those_that_prepare_batch_made_or_that_a_transform_picks(sink):
    data = [{"y": y, "x": x} for x, y in numbered(4, 2)]
    ours = create_evaluator(nn.Identity(), prepare_batch=lambda b, **_: (b["x"], b["y"]))
    other = Engine(lambda engine, batch: {"pred": batch["x"], "label": batch["y"]})
    picked = evaluated(
        sink,
        data,
        evaluator=other,
        batch_transform=lambda batch: batch["x"],
        output_transform=lambda output: {"y_pred": output["pred"], "y": output["label"]},
    )
    assert picked.rows == evaluated(sink, data, evaluator=ours).rows
    assert picked.rows[3] == [3, 30, 3, 3]


def test_a_view_of_the_users_own(sink):
    class Parity(views.View):
        def show(self, value):
            return {"even": int(value) % 2 == 0, "swatch": torch.ones(2, 2)}

    table = evaluated(sink, numbered(2, 2), Parity())
    assert table.columns == ["even", "swatch", "target", "prediction", "index"]
    assert table["even"] == [True, False]
    assert table["swatch"][0].tolist() == [[[255] * 3] * 2] * 2


def test_a_view_that_does_not_fit_warns_once_and_early_and_training_goes_on(sink):
    _, trainer, evaluator, _ = training(sink, classes=["a", "b"])
    Validate(evaluator, [(torch.rand(4, 4), torch.zeros(4).long())]).attach(trainer)
    heard = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trainer.on(Events.EPOCH_COMPLETED)(lambda: heard.append(sink.flush() or len(caught)))
        trainer.run(batches(), max_epochs=3)

    (warning,) = caught
    assert "needs shape [2], but a prediction has shape [3]" in str(warning.message)
    assert (heard, sink.tables, sink.dropped) == ([1, 1, 1], {}, 1)


@pytest.mark.parametrize(
    ("step", "message"),
    [
        (lambda engine, batch: 0.5, r"must be \(y_pred, y\), got float"),
        (lambda engine, batch: (torch.zeros(6, 3), torch.zeros(6)), r"shape \[2\].* 6 samples"),
    ],
)
def test_an_output_without_samples_warns_and_names_the_fix(step, message, sink):
    evaluator = Engine(step)
    PredictionTable(sink, views.Number(), views.Number()).attach(evaluator)
    with pytest.warns(UserWarning, match=f"{message}.*output_transform") as caught:
        evaluator.run(numbered(8, 2))
    assert (len(caught), sink.tables) == (1, {})


def test_a_wrong_set_up_is_refused(sink):
    number = views.Number()
    for arguments, options, message in [
        ((views.Image, number), {}, "input must be a view"),
        ((number, views.View()), {}, "implements show"),
        ((number, number, 12), {}, "n="),
        ((number, number), {"n": 0}, "n=1 or more"),
        ((number, number), {"indices": [-1]}, "from 0 up"),
        ((number, number), {"indices": [0.5]}, "whole numbers"),
    ]:
        with pytest.raises((TypeError, ValueError), match=message):
            PredictionTable(sink, *arguments, **options)
    _, trainer, _, _ = training(sink)
    PredictionTable(sink, number, number).attach(trainer)
    with pytest.raises(RuntimeError, match="to the evaluator"):
        trainer.run(batches())


@pytest.mark.parametrize("by_hand", [False, True])
def test_a_run_resumed_after_its_last_evaluation_still_has_the_table(by_hand, sink, tmp_path):
    def run(folder, fail=False):
        model = mlp()
        trainer = tb.create_trainer(model, sgd(model), nn.CrossEntropyLoss())
        evaluator = create_evaluator(model)
        PredictionTable(sink, views.Tabular(), views.Label(ABC), trainer).attach(evaluator)
        if by_hand:
            trainer.on(Events.EPOCH_COMPLETED(every=2))(lambda: evaluator.run(batches()))
        else:
            Validate(evaluator, batches(), every_epochs=2).attach(trainer)
        tb.AutoResume(tmp_path / folder, every=5).attach(trainer)
        evaluator.on(Events.STARTED)(lambda: evaluations.append(folder))
        trainer.on(Events.ITERATION_STARTED(once=11))(lambda: 1 / (not fail))
        trainer.run(batches(), max_epochs=3)

    evaluations = []
    run("whole")
    with pytest.raises(ZeroDivisionError):
        run("resumed", fail=True)
    run("resumed")

    (step, table), (resumed_step, resumed) = sink.tables[TAG]
    assert evaluations == ["whole", "resumed"]
    assert (resumed_step, resumed.rows) == (step, table.rows)


PIXELS = torch.randint(256, (3, 3, 4, 4), generator=torch.Generator().manual_seed(0))
INPUTS = {
    "image": (views.Image(0.4, 0.2), Normalize(0.4, 0.2)(PIXELS / 255)),
    "text": (views.Text(), ["a | b", "<i>", "c\nd"]),
    "tabular": (views.Tabular(["input"]), torch.tensor([[1], [2], [3]])),
}
MASKS = PIXELS[:, 0] % 3
HOT = torch.tensor([[0, 0, 0], [0, 1, 0], [1, 0, 1]])
TARGETS = {  # the view, targets, predictions, and the cells of both
    "label": (views.Label(ABC), torch.arange(3), 9 * torch.eye(3), ABC),
    "labels": (views.MultiLabel(ABC), HOT, 18.0 * HOT - 9, [[], ["b"], ["a", "c"]]),
    "mask": (views.Mask(ABC), MASKS, torch.eye(3)[MASKS].permute(0, 3, 1, 2), MASKS.tolist()),
    "numbers": (views.Number(), HOT, HOT.float(), HOT.tolist()),
    "image": (views.Image(), PIXELS / 255, PIXELS / 255, PIXELS.permute(0, 2, 3, 1).tolist()),
}


def test_any_input_goes_with_any_target_in_wandb_and_tensorboard(tmp_path):
    with offline_run(tmp_path), tb.WandbSink() as one, tb.TensorBoardSink(tmp_path / "tb") as other:
        for kind, (input, x) in INPUTS.items():
            for name, (target, y, made, _) in TARGETS.items():
                evaluator = Engine(lambda engine, batch: (batch[2], batch[1]))
                options = {"tag": f"{kind}/{name}", "batch_transform": lambda batch: batch[0]}
                PredictionTable([one, other], input, target, **options).attach(evaluator)
                evaluator.run([(x, y, made)])
    saved, tags = read_run(tmp_path), read_events(tmp_path / "tb").Tags()

    def content(cell, layer=None):
        if not isinstance(cell, dict):
            return cell
        return (cell["masks"][layer] if layer and "masks" in cell else cell["pixels"]).tolist()

    originals = PIXELS.permute(0, 2, 3, 1).tolist()
    inputs = {"image": originals, "text": INPUTS["text"][1], "tabular": [1, 2, 3]}
    for kind in INPUTS:
        for name, (*_, cells) in TARGETS.items():
            [(_, table)] = saved.tables(tag := f"{kind}/{name}/predictions")
            assert list(map(content, table["input"])) == inputs[kind]
            for column in ("target", "prediction"):
                assert [content(cell, column) for cell in table[column]] == cells
            assert tag in tags["images" if {kind, name} & {"image", "mask"} else "tensors"]
    [(_, table)] = saved.tables("image/mask/predictions")
    assert list(map(content, table["prediction"])) == originals
    assert table["prediction"][0]["classes"] == dict(enumerate(ABC))


@pytest.mark.slow
def test_on_two_ranks_tables_config_and_model_are_those_of_one_process(sink, tmp_path):
    quiet_settings()  # the files that the ranks stage must outlive them
    script = Path(__file__).with_name("two_rank_records.py")
    environment = os.environ | {"WORLD_SIZE": "2", "PYTHONPATH": str(script.parents[2])}
    ranks = [
        subprocess.Popen([sys.executable, script, tmp_path], env=environment | {"RANK": rank})
        for rank in "01"
    ]
    try:
        assert [rank.wait(300) for rank in ranks] == [0, 0]
    finally:
        for rank in ranks:
            rank.kill()
    saved = read_run(tmp_path)

    expected = evaluated(sink, numbered(21, 4), n=8)
    for tag in ("padded", "shuffled", "strided", "replicated"):
        [(_, table)] = saved.tables(f"{tag}/predictions")
        assert table == {column: expected[column] for column in expected.columns}
    assert saved.tables("all/predictions")[0][1]["input"] == list(range(21))
    assert saved.config["world_size"] == 2
    assert saved.config["networks"]["model"]["parameters"] == 67
    (artifact,) = saved.artifacts
    weights = torch.load(artifact.files["model.pt"], weights_only=True)
    torch.testing.assert_close(weights, mlp().state_dict(), rtol=0, atol=0)


def test_a_run_that_breaks_off_logs_its_table_since_checkpoints_keep_no_samples(sink, tmp_path):
    def go(to, breaks_off):
        trainer = tb.create_trainer(model := mlp(), sgd(model), nn.CrossEntropyLoss())
        evaluator = tb.create_evaluator(model)
        tb.PredictionTable(to, tb.views.Tabular(), tb.views.Label(list("abc")), n=3).attach(
            evaluator
        )
        tb.Validate(evaluator, batches(), every_epochs=2).attach(trainer)
        tb.AutoResume(tmp_path).attach(trainer)
        trainer.on(Events.ITERATION_STARTED(once=10))(lambda: 1 / (not breaks_off))
        trainer.run(batches(), max_epochs=3)

    with pytest.raises(ZeroDivisionError):
        go(sink, True)
    assert [(step, len(table.rows)) for step, table in sink.tables["valid/predictions"]] == [(8, 3)]
    with pytest.warns(UserWarning, match="no evaluation since the restart"):
        go(tb.MemorySink(), False)


def test_an_evaluation_of_the_training_data_does_not_replace_the_table(sink):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator, valid = tb.create_evaluator(model), batches()
    train = [(x + 100, y) for x, y in valid]
    shown = tb.views.Tabular(), tb.views.Label(list("abc"))
    tb.PredictionTable(sink, *shown, trainer, n=2).attach(evaluator)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: [evaluator.run(data) for data in (valid, train)])
    trainer.run(train)
    [(_, table)] = sink.tables["valid/predictions"]
    assert all(row[0] < 50 for row in table.rows)
