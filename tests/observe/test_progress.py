import io
import itertools
import os
import re
import threading

import pytest
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from ignite.metrics import Loss

import ignite_tb_ext as tb
from tests.support import batches, mlp, sgd, values


def run(*handlers, data=None, device="cpu", own=None, **length):
    model = mlp().to(device)
    trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy, device, **own or {})
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)}, device)
    for handler in handlers:
        (handler if hasattr(handler, "attach") else handler(evaluator)).attach(trainer)
    trainer.run(data or batches([4] * 5), **length)
    return evaluator


def test_a_file_gets_a_few_plain_lines_that_end_with_the_logged_values(sink, device):
    file, logger = io.StringIO(), tb.LossLogger(sink, every=100)
    handlers = tb.GradientAccumulation(2), lambda e: tb.Validate(e, batches(), every_epochs=10)
    evaluator = run(tb.Progress(file=file), logger, *handlers, max_epochs=20, device=device)

    first, *validations, last = file.getvalue().splitlines()
    assert first.startswith("0/60 updates")
    assert validations[1:] == [
        f"valid after 60 updates: loss {evaluator.state.metrics['loss']:.4g}"
    ]
    smoothed = values(sink.scalars["train/loss_smoothed"])[-1]
    assert re.fullmatch(rf"60/60 updates, [\d:]+ so far, loss {smoothed:.4g}, lr 0.1", last)
    assert not re.search("[\r\x1b]", file.getvalue())


@pytest.mark.parametrize(
    ("handlers", "options", "expected"),
    [
        (lambda: [tb.MaxUpdates(7)], {"data": itertools.cycle(batches())}, "7/7 updates"),
        (list, {"data": iter(batches())}, "4/4 updates"),
        (list, {"own": {"gradient_accumulation_steps": 2}, "max_epochs": 2}, "10/10 iterations"),
        (lambda: [tb.GradientAccumulation(2, drop_last=True)], {"max_epochs": 2}, "4/4 updates"),
    ],
)
def test_it_counts_updates_where_they_can_be_told(handlers, options, expected):
    run(tb.Progress(file=(file := io.StringIO())), *handlers(), **options)
    assert file.getvalue().splitlines()[-1].startswith(f"{expected}, ")


def test_a_terminal_gets_one_bar_with_the_time_left():
    pty = pytest.importorskip("pty")
    (reader, writer), chunks = pty.openpty(), []
    pytest.importorskip("termios").tcsetwinsize(writer, (24, 120))

    def read():
        while True:
            try:
                chunks.append(os.read(reader, 4096))
            except OSError:
                return

    class Slow(tb.Handler):
        def register(self, engine):
            self.listen(engine, Events.ITERATION_STARTED, lambda _: threading.Event().wait(0.21))

    (thread := threading.Thread(target=read)).start()
    with open(writer, "w", encoding="utf-8") as terminal:
        run(tb.Progress(file=terminal), Slow())
    thread.join()
    text = b"".join(chunks).decode()
    assert re.search(r"\r 60%\|█+.* 3/5 updates, [\d:]+ so far, [\d:]+ left, loss \d", text)
    assert text.count("\n") == 1
    assert "100%" in text.split("\r")[-2]


def test_an_epoch_table_has_a_row_for_each_validation_of_a_stream(sink):
    file = io.StringIO()
    table = tb.EpochTable(file=file)
    handlers = [
        lambda e: tb.Validate(e, batches(), every_updates=10),
        lambda e: tb.Monitor(sink, evaluator=e),
    ]
    run(tb.MaxUpdates(35), table, *handlers, data=itertools.cycle(batches()))

    assert [(row["iteration"], row["valid_loss"]) for row in table.history] == sink.scalars[
        "valid/loss"
    ]
    header, *rows = map(str.split, file.getvalue().splitlines())
    assert header == ["epoch", "iteration", "train_loss", "valid_loss", "time"]
    assert [row[1] for row in rows] == ["10", "20", "30", "35"]
