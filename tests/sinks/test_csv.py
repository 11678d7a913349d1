import csv
import math

import pandas
import pytest
import torch.nn.functional as F
from ignite.engine import Events

import ignite_tb_ext as tb
from tests.support import Kill, batches, mlp, sgd


def train(folder, crash_at=None, every=3, seed=0, resumes=True):
    trainer = tb.create_trainer(model := mlp(seed=seed), sgd(model), F.cross_entropy)
    with tb.CsvSink(folder / "scalars.csv") as sink:
        sink.scalar("baseline", seed, 0)
        tb.LossLogger(sink, every=1).attach(trainer)
        if resumes:
            tb.AutoResume(folder / "saved", every=every).attach(trainer)

        @trainer.on(Events.ITERATION_STARTED(once=crash_at or 99))
        def crash():
            raise Kill

        trainer.run(batches(), max_epochs=2)
    return sink.path.read_bytes()


def test_values_come_back_exactly_and_no_tag_is_a_formula(tmp_path):
    tags = ["=1+1", "+a", "-b", "@c", " =d", "\t=e", 'a,"b";=c', "line\n=break", "é/猫"]
    numbers = [0.1 + 0.2, -1e-300, math.inf, -math.inf, 1e22, 3, -2.5, 0, math.nan]
    with tb.CsvSink(tmp_path / "new" / "s.csv") as sink:
        for step, (tag, value) in enumerate(zip(tags, numbers, strict=True)):
            sink.scalar(tag, value, step)
        sink.text("ignored", "text", 1)
    table = pandas.read_csv(sink.path, float_precision="round_trip")
    assert list(table.columns) == ["step", "tag", "value"]
    assert list(map(repr, table.value)) == [repr(float(number)) for number in numbers]
    assert list(table.tag) == [
        "'=1+1",
        "'+a",
        "'-b",
        "'@c",
        "' =d",
        "' =e",
        tags[6],
        "line =break",
        tags[8],
    ]
    with sink.path.open(encoding="utf-8", newline="") as file:
        assert [len(row) for row in csv.reader(file)] == [3] * 10


@pytest.mark.parametrize("crash_at", [2, 4, 6, 8])
@pytest.mark.parametrize("torn", [b"", b'9,"train/lo', b'9,"train/loss",0.1'])
@pytest.mark.matrix
def test_after_a_restart_the_file_is_that_of_the_whole_run(crash_at, torn, tmp_path):
    with pytest.raises(Kill):
        train(tmp_path / "parts", crash_at)
    with (tmp_path / "parts" / "scalars.csv").open("ab") as file:
        file.write(torn)
    assert train(tmp_path / "parts") == train(tmp_path / "whole")


def test_a_new_run_moves_an_earlier_one_aside(tmp_path):
    first, second = (train(tmp_path, seed=seed, resumes=False) for seed in (0, 1))
    assert (tmp_path / "scalars.earlier-1.csv").read_bytes() == first
    assert second == train(tmp_path / "alone", seed=1, resumes=False)


@pytest.mark.parametrize(
    "text",
    ["name,age\nAda,36\n", "step;tag;value\r\n1;a;0,5\r\n", "step,tag,value\n1,a,0.5\n", "notes"],
)
def test_another_programs_file_is_refused_and_left_alone(text, tmp_path):
    (path := tmp_path / "s.csv").write_bytes(text.encode())
    with pytest.raises(ValueError, match="Move it away"):
        tb.CsvSink(path)
    assert path.read_bytes() == text.encode()


def test_rows_that_cannot_be_written_wait_until_they_can(tmp_path):
    with tb.CsvSink(path := tmp_path / "s.csv") as sink:
        path.unlink()
        path.mkdir()
        with pytest.warns(UserWarning, match="could not write"):  # noqa: PT031
            sink.scalar("a", 1, 1)
            sink.flush()
        path.rmdir()
    assert (path.read_text(), sink.dropped) == ('step,tag,value\n1,"a",1.0\n', 0)


def test_a_finished_job_that_is_run_again_repeats_no_row(tmp_path):
    contents = []
    for _ in range(2):
        trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
        with tb.CsvSink(tmp_path / "scalars.csv") as sink:
            for handler in (tb.LossLogger(sink, every=1), tb.AutoResume(tmp_path / "saved")):
                handler.attach(trainer)
            sink.scalar("test/loss", 0.5, trainer.run(batches()).iteration)
        contents.append(sink.path.read_text())
    assert contents[0] == contents[1]
    assert contents[1].count("test/loss") == 1


@pytest.mark.parametrize(("first", "is_new"), [(0, True), (1, True), (5, False)])
def test_a_loop_that_logs_by_hand_is_a_new_run_if_it_starts_again(first, is_new, tmp_path):
    for steps in range(min(first, 1), 5), range(first, first + 3):
        with tb.CsvSink(tmp_path / "s.csv") as sink:
            for step in steps:
                sink.scalar("loss", len(steps), step)
    assert list(pandas.read_csv(sink.path).step) == list(steps if is_new else range(1, 8))
    assert (tmp_path / "s.earlier-1.csv").exists() == is_new
