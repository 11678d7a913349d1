import io
import re

import pandas
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.handlers import ProgressBar
from ignite.metrics import Accuracy, ConfusionMatrix, Loss

import ignite_tb_ext as tb
from tests.support import batches, joined, mlp, plain_loop

VALID = batches((8, 3), seed=2)


def engines():
    model = mlp()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=0.5), F.cross_entropy)
    metrics = {"accuracy": Accuracy(), "matrix": ConfusionMatrix(3), "loss": Loss(F.cross_entropy)}
    return trainer, tb.create_evaluator(model, metrics)


def by_hand(epochs):
    model, losses, valid = mlp(), [], []
    optimizer, (x, y) = torch.optim.SGD(model.parameters(), lr=0.5), joined(VALID)
    for _ in range(epochs):
        losses += plain_loop(model, optimizer, F.cross_entropy, batches())[0]
        valid.append(F.cross_entropy(model(x), y).item())
    return pandas.Series(losses).ewm(alpha=0.02).mean().tolist(), valid


def test_rows_hold_the_numbers_of_a_plain_loop_in_aligned_columns(capsys):
    (trainer, evaluator), table, (smoothed, valid) = engines(), tb.EpochTable(), by_hand(3)
    table.attach(trainer)
    tb.Validate(evaluator, VALID).attach(trainer)
    trainer.run(batches(), max_epochs=3)

    assert [row["train_loss"] for row in table.history] == pytest.approx(smoothed[3::4])
    assert [row["valid_loss"] for row in table.history] == pytest.approx(valid)
    lines = capsys.readouterr().out.splitlines()
    assert lines[0].split() == ["epoch", "train_loss", "valid_loss", "accuracy", "time"]
    assert lines[3].split()[:3] == ["3", f"{smoothed[-1]:.4f}", f"{valid[-1]:.4f}"]
    assert len({tuple(word.end() for word in re.finditer(r"\S+", line)) for line in lines}) == 1


def test_an_epoch_without_an_evaluation_shows_no_stale_metrics():
    (trainer, evaluator), table = engines(), tb.EpochTable(file=io.StringIO())
    table.attach(trainer)
    tb.Validate(evaluator, VALID, every_epochs=2).attach(trainer)
    trainer.run(batches(), max_iters=14)
    rows = [(row["iteration"], "valid_loss" in row) for row in table.history]
    assert rows == [(4, False), (8, True), (12, False), (14, True)]
    assert [len(line.split()) for line in table.file.getvalue().splitlines()] == [3, 3, 5, 5, 3, 5]


@pytest.mark.parametrize(("encoding", "marks"), [("utf-8", "  ↑↓  "), ("ascii", "  ^v  ")])
def test_marks_compare_with_the_epoch_before(encoding, marks):
    trainer, evaluator = Engine(lambda *_: 0.0), Engine(lambda *_: None)
    scores = iter([2, 2, 3e9, -1e-9, float("nan"), 1])
    evaluator.on(Events.COMPLETED)(lambda engine: engine.state.metrics.update(score=next(scores)))
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run([0]))
    file = io.TextIOWrapper(io.BytesIO(), encoding)
    tb.EpochTable(evaluator, marks=True, file=file).attach(trainer)
    trainer.run([0], max_epochs=6)
    lines = file.buffer.getvalue().decode(encoding).splitlines()
    assert "".join(line[-11] for line in lines[1:]) == marks
    assert len(set(map(len, lines))) == 1


def test_a_run_that_has_diverged_does_not_look_healthy():
    trainer = Engine(lambda engine, _: 1.0 if engine.state.epoch == 1 else float("nan"))
    table = tb.EpochTable(file=io.StringIO())
    table.attach(trainer)
    trainer.run([0, 0], max_epochs=2)
    assert [str(row["train_loss"])[:3] for row in table.history][1] == "nan"


def test_ignites_progress_bar_shows_the_smoothed_loss_and_makes_way():
    (trainer, _), screen, (smoothed, _) = engines(), io.StringIO(), by_hand(2)
    ProgressBar(file=screen, mininterval=0).attach(trainer, state_attributes=["smoothed"])
    tb.EpochTable(file=screen).attach(trainer)
    trainer.run(batches(), max_epochs=2)

    shown = set(re.findall(r"smoothed_loss=([\d.]+)", screen.getvalue()))
    assert shown == {f"{value:.3g}" for value in smoothed}
    left = [line.rpartition("\r")[2].split() for line in screen.getvalue().split("\n")]
    assert [words[0] for words in left if words] == ["epoch", "1", "2"]


def test_a_closed_file_gives_one_warning_and_training_goes_on():
    (trainer, _), table = engines(), tb.EpochTable(file=io.StringIO())
    table.attach(trainer)
    table.file.close()
    with pytest.warns(UserWarning, match="EpochTable could not") as caught:
        trainer.run(batches(), max_epochs=3)
    assert (len(caught), len(table.history)) == (1, 3)


def test_it_belongs_on_the_trainer():
    _, evaluator = engines()
    tb.EpochTable().attach(evaluator)
    with pytest.raises(ValueError, match="to the trainer"):
        evaluator.run(VALID)


def test_the_epoch_in_which_a_run_diverges_shows_it():
    trainer, data = engines()[0], batches()
    data[2][0].fill_(torch.nan)
    (table := tb.EpochTable()).attach(trainer)
    trainer.run(data)
    assert pandas.isna(table.history[0]["train_loss"])
