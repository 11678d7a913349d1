import copy
import math
import os
import signal
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_evaluator, create_supervised_trainer
from ignite.handlers import EarlyStopping, FastaiLRFinder
from ignite.metrics import Accuracy, Loss
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import init_device_mesh
from torch.nn.parallel import DistributedDataParallel

import ignite_tb_ext as tb
from tests.processes import in_process, on_ranks
from tests.support import Kill, assert_identical, batches, mlp, sgd, steps

NAN = math.nan
VALID = batches(seed=7)


@torch.no_grad()
def scale(weights, factor):
    for weight in weights:
        weight.mul_(factor)


def loss_of(model):
    return sum(F.cross_entropy(model(x), y).item() for x, y in VALID) / len(VALID)


def loss_of_file(best, model=None):
    (model := model or mlp(seed=9)).load_state_dict(torch.load(best.path))
    return loss_of(model)


class Scripted:
    """An unchanged trainer whose own handler runs an evaluator that gives these scores."""

    def __init__(self, scores, *handlers, crash_in=None):
        self.model, self.weights = mlp(), {}
        self.trainer = create_supervised_trainer(self.model, sgd(self.model), F.cross_entropy)
        trainer, evaluator, weights, model = (
            self.trainer,
            Engine(lambda *_: None),
            self.weights,
            self.model,
        )

        @evaluator.on(Events.EPOCH_COMPLETED)
        def score():
            evaluator.state.metrics = {"score": scores[trainer.state.epoch - 1], "name": "text"}

        trainer.add_event_handler(Events.EPOCH_COMPLETED, lambda: evaluator.run([0]))

        class Notes(tb.Handler):
            def register(self, engine):
                self.listen(engine, Events.EPOCH_STARTED, self.crash)
                self.listen(engine, Events.EPOCH_COMPLETED, self.note)

            def note(self, engine):
                weights[engine.state.epoch] = copy.deepcopy(model.state_dict())

            def crash(self, engine):
                if engine.state.epoch == crash_in:
                    raise Kill

            def state_dict(self):
                return {}

            def load_state_dict(self, state):
                pass

        for handler in (Notes(), *handlers):
            handler.attach(trainer)
        self.run = lambda: trainer.run(batches(), max_epochs=len(scores)).epoch


@pytest.mark.parametrize(
    ("scores", "mode", "epoch"),
    [
        ([3, 1, 2, 1], "min", 2),
        ([NAN, 1, 5, math.inf, NAN, 5], "max", 3),
        ([NAN, -math.inf, 9], "min", 3),
    ],
)
def test_the_file_has_the_first_best_weights_and_load_puts_them_back(scores, mode, epoch, tmp_path):
    best = tb.KeepBest(tmp_path, "score", mode=mode)
    (run := Scripted(scores, best)).run()
    assert_identical(torch.load(best.path), run.weights[epoch])
    assert (best.score, best.notes["epoch"], best.notes["iteration"]) == (
        scores[epoch - 1],
        epoch,
        4 * epoch,
    )
    best.load()
    assert_identical(run.model, run.weights[epoch])


@pytest.mark.slow
def test_another_script_loads_the_file_without_this_library(tmp_path):
    Scripted([1], best := tb.KeepBest(tmp_path, "score", mode="min")).run()
    script = (
        "import sys, torch; from torch.nn import *; sys.modules['ignite_tb_ext'] = None;"
        "Sequential(Linear(4, 8), Tanh(), Linear(8, 3)).load_state_dict(torch.load(sys.argv[1]))"
    )
    subprocess.run([sys.executable, "-c", script, best.path], check=True)


@pytest.mark.parametrize(("options", "last"), [({}, 6), ({"min_delta": 0.5}, 4)])
def test_patience_ends_the_run(options, last, tmp_path):
    best = tb.KeepBest(tmp_path, "score", mode="min", patience=2, **options)
    assert Scripted([5, 4, NAN, 3.9, 3.9, 7, 0, 0], best).run() == last
    assert best.score == 3.9


@pytest.mark.parametrize("crash_in", range(2, 7))
@pytest.mark.parametrize("every", [4, 12])
@pytest.mark.matrix
def test_a_restart_keeps_the_best_and_the_patience(crash_in, every, tmp_path):
    def script(**options):
        best = tb.KeepBest(tmp_path / "best", "score", mode="max", patience=3)
        resume = tb.AutoResume(tmp_path / "saved", every=every)
        return Scripted([1, 2, 5, 4, 3, 2, 9], best, resume, **options), best

    (whole := Scripted([0] * 3)).run()
    with pytest.raises(Kill):
        script(crash_in=crash_in)[0].run()
    for _ in range(2):  # a run that has stopped stays so
        run, best = script()
        assert run.run() == 6
        assert_identical(torch.load(best.path), whole.weights[3])
    assert run.weights == {}


def dies_while_writing(folder):
    class Fatal(nn.Module):
        """Pickling this ends the process, with a part of the file written."""

        def __reduce__(self):
            os.kill(os.getpid(), signal.SIGKILL)

    run = Scripted([2, 1], tb.KeepBest(folder, "score", mode="min"))

    def add(module, state, *_):
        if run.trainer.state.epoch == 2:
            state["fatal"] = Fatal()

    run.model.register_state_dict_post_hook(add)
    for notes in [
        h for h in tb.Run(run.trainer).handlers(tb.Handler) if type(h).__name__ == "Notes"
    ]:
        notes.detach(run.trainer)
    run.run()


@pytest.mark.slow
def test_a_kill_in_the_middle_of_a_write_leaves_the_earlier_best(tmp_path):
    assert in_process(dies_while_writing, tmp_path) == -signal.SIGKILL
    (whole := Scripted([0])).run()
    tb.KeepBest(tmp_path, "score", mode="min").load(model := mlp(seed=9))
    assert_identical(model, whole.weights[1])


@pytest.mark.parametrize("url", [False, True])
def test_a_new_run_keeps_an_earlier_runs_file_aside(url, tmp_path):
    folder = f"memory://{tmp_path.name}/best" if url else tmp_path
    for scores in ([1], [7, 5]):
        (run := Scripted(scores, best := tb.KeepBest(folder, "score", mode="min"))).run()
    best.load(model := mlp(seed=9))
    assert_identical(model, run.weights[2])
    assert sorted(best._folder.names()) == ["best.pt", "earlier-1.pt"]


def test_for_the_averages_metric_the_weights_are_the_averages(tmp_path, sink):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(4, 3), nn.BatchNorm1d(3))
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    best, valid = tb.KeepBest(tmp_path, "ema_loss"), batches(seed=2)
    for handler in (best, tb.EMA(0.8), tb.Validate(evaluator, valid), tb.ModelArtifact(sink, best)):
        handler.attach(trainer)
    trainer.run(batches(), max_epochs=4)

    (other := copy.deepcopy(model).eval()).load_state_dict(torch.load(best.path))
    loss = sum(F.cross_entropy(other(x), y).item() for x, y in valid) / len(valid)
    assert loss == pytest.approx(best.score) != best.notes["loss"]
    [(_, artifact)] = sink.files["artifacts/model"]
    assert_identical(torch.load(artifact.files["best.pt"]), other)
    assert artifact.metadata["ema_loss"] == best.score


def test_it_waits_for_an_average_that_starts_late(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    best, valid = tb.KeepBest(tmp_path, "swa_loss"), batches(seed=2)
    for handler in (best, tb.WeightAveraging(3, evaluator), tb.Validate(evaluator, valid)):
        handler.attach(trainer)
    trainer.run(batches(), max_epochs=4)

    (other := mlp()).load_state_dict(torch.load(best.path))
    loss = sum(F.cross_entropy(other(x), y).item() for x, y in valid) / len(valid)
    assert loss == pytest.approx(best.score)


def test_it_does_not_wait_for_an_ema_that_is_never_evaluated(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    tb.EMA(0.8, evaluator).attach(trainer)
    tb.KeepBest(tmp_path, "ema_loss", evaluator=evaluator).attach(trainer)
    trainer.on(Events.EPOCH_COMPLETED)(lambda: evaluator.run(iter(batches())))
    with pytest.warns(UserWarning, match="twice"), pytest.raises(ValueError, match="'ema_loss'"):
        trainer.run(batches())


def test_under_master_weights_the_file_has_the_fp32_values(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    precision, best = tb.MixedPrecision(torch.bfloat16, master_weights=True), tb.KeepBest(tmp_path)
    for handler in (precision, best, tb.Validate(evaluator, batches())):
        handler.attach(trainer)
    trainer.run(batches())
    precision.detach(trainer)
    assert_identical(torch.load(best.path), model)


def test_wrong_set_ups_name_the_fix(tmp_path):
    with pytest.raises(ValueError, match="mode='min' or 'max'"):
        tb.KeepBest(tmp_path, "accuracy")
    with pytest.raises(ValueError, match=r"'scor'.*\['score'\]"):
        Scripted([1], tb.KeepBest(tmp_path, "scor", mode="min")).run()
    Scripted([NAN], best := tb.KeepBest(tmp_path, "score", mode="min")).run()
    with pytest.raises(FileNotFoundError, match="no validation has given a finite"):
        best.load()
    tb.KeepBest(tmp_path).attach(trainer := tb.create_trainer(m := mlp(), sgd(m), F.cross_entropy))
    with pytest.raises(ValueError, match="evaluator="):
        trainer.run(batches())


def test_a_test_set_is_logged_under_its_name_and_decides_nothing(tmp_path, sink):
    model, train, test = mlp(), batches(), batches(seed=5)
    trainer = create_supervised_trainer(model, optimizer := sgd(model), F.cross_entropy)
    evaluator = create_supervised_evaluator(
        model, {"loss": Loss(F.cross_entropy), "hits": Accuracy()}
    )
    plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer)
    scored, results = [], []
    stopper = EarlyStopping(9, lambda e: scored.append(e.state.metrics["loss"]) or 0, trainer)
    evaluator.add_event_handler(Events.COMPLETED, stopper)
    best = tb.KeepBest(tmp_path, evaluator=evaluator)
    for handler in (
        tb.Validate(evaluator, train),
        tb.Schedule(plateau),
        best,
        tb.Monitor(sink, evaluator=evaluator),
    ):
        handler.attach(trainer)
    trainer.on(Events.EPOCH_COMPLETED(once=1))(lambda: results.append(tb.evaluate(evaluator, test)))
    trainer.run(train, max_epochs=2)
    results.append(tb.evaluate(evaluator, test, name="held_out"))

    loss = sum(F.cross_entropy(model(x), y).item() for x, y in test) / len(test)
    assert results[1]["loss"] == pytest.approx(loss)
    assert sink.scalars["test/loss"] == [(4, results[0]["loss"])]
    assert sink.scalars["held_out/hits"] == [(8, results[1]["hits"])]
    assert steps(sink.scalars["valid/loss"]) == [4, 8]
    assert (len(scored), plateau.last_epoch) == (2, 2)
    assert best.score == min(scored) == evaluator.state.metrics["loss"]


def on_two_ranks(rank, folder, sharded):
    model = mlp()
    model = (
        fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
        if sharded
        else DistributedDataParallel(model)
    )
    trainer = tb.create_trainer(model, sgd(model, lr=2), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    valid, best = batches(seed=7), tb.KeepBest(folder / "best", patience=2)
    for handler in (best, tb.Validate(evaluator, valid), tb.Progress()):
        handler.attach(trainer)
    assert trainer.run(batches(seed=rank), max_epochs=50).epoch == best.notes["epoch"] + 2
    best.load()
    assert tb.evaluate(evaluator, valid)["loss"] == pytest.approx(best.score)
    (plain := mlp()).load_state_dict(torch.load(best.path))
    assert sum(F.cross_entropy(plain(x), y).item() for x, y in valid) / 4 == pytest.approx(
        best.score
    )
    for by_handler in (False, True):
        swapping_on_two_ranks(rank, folder, model, by_handler)


def swapping_on_two_ranks(rank, folder, model, by_handler):
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    metrics, weights = evaluator.state.metrics, list(model.parameters())
    evaluator.add_event_handler(Events.STARTED, scale, weights, 2)
    evaluator.add_event_handler(Events.COMPLETED, scale, weights, 0.5)
    evaluator.on(Events.COMPLETED)(lambda: metrics.update(own_loss=metrics["loss"]))
    best = tb.KeepBest(folder / f"{by_handler}", "own_loss" if by_handler else "loss")
    for handler in (best, tb.Validate(evaluator, VALID)):
        handler.attach(trainer)
    trainer.run(batches(seed=rank), max_epochs=2)
    assert loss_of_file(best) == pytest.approx(best.score)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True])
def test_all_ranks_stop_together_and_load_one_plain_file(sharded, tmp_path):
    assert on_ranks(on_two_ranks, tmp_path, sharded) == [0, 0]


def test_a_branch_leaves_its_sources_best_alone_and_has_its_own(tmp_path):
    def run(scores, folder, best, **options):
        resume = tb.AutoResume(tmp_path / folder, every=4, keep_every=4, **options)
        Scripted(scores, resume, handler := tb.KeepBest(tmp_path / best, "score", mode="min")).run()
        return handler

    source = run([3, 2, 1], "long", "best").path
    before, milestone = source.read_bytes(), tmp_path / "long/checkpoint-000000004.pt"
    for _ in range(2):
        with pytest.raises(ValueError, match=r"another run's\. Give KeepBest a new directory"):
            run([3, 0], "branch", "best", start_from=milestone)
    assert source.read_bytes() == before
    for _ in range(2):
        assert run([3, 2.5], "branch", "own", start_from=milestone).score == 2.5


def test_two_in_one_directory_are_refused(tmp_path):
    both = (tb.KeepBest(tmp_path, "score", mode=mode) for mode in ("min", "max"))
    with pytest.raises(ValueError, match="Give each a directory of its own"):
        Scripted([1], *both).run()


def with_batch_norm(rank, folder):
    model = nn.Sequential(nn.BatchNorm1d(batches()[0][0].shape[1]), mlp())
    trainer = tb.create_trainer(DistributedDataParallel(model), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    valid, best = batches(seed=7), tb.KeepBest(folder / "best")
    for handler in (best, tb.Validate(evaluator, valid[rank::2])):
        handler.attach(trainer)
    trainer.run([(x + 3 * rank, y) for x, y in batches(seed=rank)], max_epochs=2)
    model.eval().load_state_dict(torch.load(best.path))
    losses = [F.cross_entropy(model(x), y).item() for x, y in valid]
    assert best.score == pytest.approx(sum(losses) / 4)


@pytest.mark.slow
def test_the_score_is_the_files_although_the_ranks_statistics_differ(tmp_path):
    assert on_ranks(with_batch_norm, tmp_path) == [0, 0]


def test_a_resumed_run_does_not_adopt_another_folds_file(tmp_path):
    def fold(name, scores):
        best = tb.KeepBest(tmp_path / "best", "score", mode="min")
        Scripted(scores, best, tb.AutoResume(tmp_path / name)).run()
        return best.score

    assert (fold("a", [3, 1, 2]), fold("b", [3, 0.5, 2])) == (1, 0.5)
    with pytest.raises(ValueError, match="another run's"):
        fold("a", [3, 1, 2])
    (tmp_path / "b").rename(tmp_path / "moved")
    assert fold("moved", [3, 0.5, 2, 2]) == fold("moved", [3, 0.5, 2, 2, 2]) == 0.5
    (tmp_path / "moved").rename(tmp_path / "twice")
    assert fold("twice", [3, 0.5, 2, 2, 2, 0.4]) == 0.4
    (tmp_path / "twice").rename(tmp_path / "moved")
    assert fold("moved", [3, 0.5, 2, 2, 2, 0.4]) == 0.4
    assert fold("longer", [3, 3, 3, 3, 3, 3, 0.1]) == 0.1
    with pytest.raises(ValueError, match="another run's"):
        fold("moved", [3, 0.5, 2, 2, 2])


def test_ignites_rate_finder_leaves_the_best_file_and_the_logs_alone(tmp_path):
    def start():
        trainer = tb.create_trainer(model := mlp(), optimizer := sgd(model), F.cross_entropy)
        evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
        with tb.TensorBoardSink(tmp_path / "logs") as sink:
            own = tb.KeepBest(tmp_path / "best"), tb.AutoResume(tmp_path / "saved")
            for handler in (*own, tb.Validate(evaluator, batches()), tb.LossLogger(sink, every=2)):
                handler.attach(trainer)
            to_save = {"model": model, "optimizer": optimizer}
            with FastaiLRFinder().attach(trainer, to_save, float, end_lr=0.2) as trial:
                trial.run(batches())
            trainer.run(batches(), max_epochs=2)

    start()
    start()
    assert os.listdir(tmp_path / "best") == ["best.pt"]
    assert steps(tb.read_run(tmp_path / "logs").scalars["train/loss"]) == [2, 4, 6, 8]


class Scoring:
    """A script whose handler makes the score, from what the evaluator's step has collected."""

    def __init__(self, folder, model=None):
        self.model = model = model or mlp()
        self.trainer = create_supervised_trainer(model, sgd(model), F.cross_entropy)
        self.losses = losses = []
        self.evaluator = Engine(
            lambda _, b: losses.append(F.cross_entropy(model(b[0]), b[1]).item())
        )
        self.evaluator.on(Events.STARTED)(lambda: losses.clear())
        self.best = tb.KeepBest(folder, evaluator=self.evaluator)
        self.best.attach(self.trainer)

    def swap_in(self):
        scale(self.model.parameters(), 3)

    def swap_back(self):
        scale(self.model.parameters(), 1 / 3)  # inexact, as a schedule-free optimizer's is

    def score(self):
        self.evaluator.state.metrics["loss"] = sum(self.losses) / len(self.losses)

    def score_again(self):
        self.evaluator.state.metrics["loss"] = loss_of(self.model)

    def look(self):
        loss_of(self.model)

    def fit(self):
        for value in (9.0, 0.0, 2.0):
            self.model.temperature.data.fill_(value + 1)
            self.look()

    def evaluate(self):
        self.evaluator.run(VALID)

    def run(self, around="evaluate", start="", end=""):
        for engine, event, names in (
            (self.trainer, Events.EPOCH_COMPLETED, around),
            (self.evaluator, Events.STARTED, start),
            (self.evaluator, Events.COMPLETED, end),
        ):
            for name in names.split():
                engine.add_event_handler(event, getattr(self, name))
        self.trainer.run(batches(), max_epochs=3)
        return self.best


@pytest.mark.parametrize(
    "script",
    [
        {"start": "swap_in", "end": "score swap_back"},
        {"start": "swap_in", "end": "swap_back look score"},
        {"start": "swap_in", "end": "score_again swap_back"},
        {"around": "swap_in evaluate", "end": "swap_back score"},
        {"around": "swap_in evaluate swap_back", "end": "score"},
        {"around": "evaluate swap_back", "end": "swap_in score_again"},
        {"end": "score swap_in look swap_back"},
    ],
    ids=str,
)
def test_the_file_has_the_weights_that_a_handler_has_scored(script, tmp_path):
    best = Scoring(tmp_path).run(**script)
    assert loss_of_file(best) == pytest.approx(best.score)


def test_so_it_has_if_the_evaluation_is_cut_short(tmp_path):
    script = Scoring(tmp_path)
    script.evaluator.on(Events.ITERATION_COMPLETED(every=4))(lambda engine: engine.terminate())
    script.evaluator.on(Events.COMPLETED)(lambda engine: setattr(engine.state, "max_epochs", None))
    best = script.run(start="swap_in", end="score swap_back")
    assert loss_of_file(best) == pytest.approx(best.score)


def test_so_it_has_if_a_handler_runs_another_evaluator(tmp_path):
    script, other = Scoring(tmp_path), Engine(lambda *_: None)
    tb.MetricsLogger(tb.MemorySink(), script.trainer).attach(other)
    script.run_other = lambda: other.run([0])
    best = script.run(start="swap_in", end="score swap_back run_other")
    assert loss_of_file(best) == pytest.approx(best.score)


class Calibrated(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = mlp()
        self.register_buffer("temperature", torch.ones(1))

    def forward(self, x):
        return self.layers(x) / self.temperature


def test_the_file_has_swapped_weights_together_with_what_was_fitted_to_them(tmp_path):
    best = Scoring(tmp_path, Calibrated()).run(start="swap_in", end="fit score_again swap_back")
    assert loss_of_file(best, Calibrated()) == pytest.approx(best.score)


def test_a_swap_after_the_last_batch_that_may_have_made_the_score_is_refused(tmp_path):
    with pytest.raises(ValueError, match=r"swap them in on the evaluator's Events\.STARTED"):
        Scoring(tmp_path).run(end="swap_in score_again swap_back")


class LearnedLoss(nn.Module):
    def __init__(self):
        super().__init__()
        self.scale = nn.Parameter(torch.ones(()))

    def forward(self, prediction, target):
        return F.cross_entropy(prediction * self.scale, target)


class WithAverage(nn.Module):
    """Holds the model and its average, as ema-pytorch's wrapper does."""

    def __init__(self, model):
        super().__init__()
        self.online, self.average = model, copy.deepcopy(model).requires_grad_(False)

    def forward(self, x):
        return self.average(x)

    @torch.no_grad()
    def update(self):
        for mean, weight in zip(self.average.parameters(), self.online.parameters(), strict=True):
            mean.lerp_(weight, 0.5)


def trainer_of(forward, trained, loss_fn=F.cross_entropy, wrapper=None):
    optimizer = torch.optim.SGD([p for module in trained for p in module.parameters()], 0.1)

    def step(engine, batch):
        optimizer.zero_grad()
        loss_fn(forward(batch[0]), batch[1]).backward()
        optimizer.step()
        if wrapper is not None:
            wrapper.update()

    return Engine(step)


def best_of(trainer, evaluated, folder, *handlers, metric="loss"):
    evaluator = create_supervised_evaluator(evaluated, {"loss": Loss(F.cross_entropy)})
    for handler in (best := tb.KeepBest(folder, metric), tb.Validate(evaluator, VALID), *handlers):
        handler.attach(trainer)
    trainer.run(batches(), max_epochs=2)
    return best


@pytest.mark.parametrize("evaluated", ["model", "ema", "torchs average", "wrapped", "its average"])
def test_the_keys_are_the_models_although_the_optimizer_also_trains_a_loss(evaluated, tmp_path):
    model, loss_fn = mlp(), LearnedLoss()
    wrapper = WithAverage(model) if evaluated in ("wrapped", "its average") else None
    trainer = trainer_of(model, [model, loss_fn], loss_fn, wrapper)
    if evaluated == "ema":
        best = best_of(trainer, model, tmp_path, tb.EMA(0.8), metric="ema_loss")
    elif evaluated == "torchs average":
        average = torch.optim.swa_utils.AveragedModel(model)
        trainer.on(Events.ITERATION_COMPLETED)(lambda: average.update_parameters(model))
        best = best_of(trainer, average, tmp_path)
    else:
        best = best_of(trainer, wrapper.average if evaluated == "its average" else model, tmp_path)
    assert loss_of_file(best) == pytest.approx(best.score)


def test_two_trained_modules_have_the_keys_of_the_model_that_is_evaluated(tmp_path):
    first, middle, last = whole = mlp()
    trainer = trainer_of(lambda x: last(middle(first(x))), [first, last])
    best = best_of(trainer, whole, tmp_path)
    assert loss_of_file(best) == pytest.approx(best.score)


@pytest.mark.parametrize("evaluated", ["a part", "more"])
def test_the_scripts_own_model_is_kept_whole_and_alone(evaluated, tmp_path):
    model = nn.Sequential(mlp(), nn.Linear(3, 3))
    scored = model[0] if evaluated == "a part" else nn.Sequential(model, nn.LogSoftmax(1))
    best = best_of(trainer_of(model, [model]), scored, tmp_path)
    assert list(torch.load(best.path)) == list(model.state_dict())


def test_a_frozen_backbone_is_kept_although_the_evaluator_also_names_the_head(tmp_path):
    head = (model := mlp())[-1]
    trainer = trainer_of(model, [head])
    evaluator = Engine(lambda _, batch: (head(model[:-1](batch[0])), batch[1]))
    Loss(F.cross_entropy).attach(evaluator, "loss")
    for handler in (best := tb.KeepBest(tmp_path), tb.Validate(evaluator, VALID)):
        handler.attach(trainer)
    trainer.run(batches())
    assert loss_of_file(best) == pytest.approx(best.score)


def test_weights_that_are_swapped_in_under_master_weights_are_kept(tmp_path):
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    evaluator = tb.create_evaluator(model, {"loss": Loss(F.cross_entropy)})
    evaluator.on(Events.STARTED)(lambda: scale(model.parameters(), 4))
    evaluator.on(Events.COMPLETED)(lambda: scale(model.parameters(), 0.25))
    precision, best = tb.MixedPrecision(torch.bfloat16, master_weights=True), tb.KeepBest(tmp_path)
    for handler in (precision, best, tb.Validate(evaluator, VALID)):
        handler.attach(trainer)
    trainer.run(batches())
    assert loss_of_file(best) == pytest.approx(best.score, rel=0.02)
