"""Where the line runs between state and what only looks like it."""

import copy
import signal
import struct
import threading
from collections import defaultdict, deque, namedtuple
from enum import Enum
from types import SimpleNamespace

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn
from torch.utils.data import DataLoader, Dataset, TensorDataset

import ignite_tb_ext as tb
from tests.support import Log, assert_identical, batches, joined, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error:A resumed run", "error:AutoResume")


def trainer_in(folder, stop_at=99, model=None):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Dropout(), mlp()) if model is None else model
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.AutoResume(folder).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at), trainer.terminate)
    return trainer, model


def test_a_handlers_state_comes_back_but_not_its_start_time_or_the_flag_that_stopped_it(tmp_path):
    def start(now):
        (trainer, model), log = trainer_in(tmp_path), []
        own = {"best": None, "decayed": False, "stop": False, "began": 0}
        trainer.on(Events.STARTED)(lambda: own.update(began=now))

        @trainer.on(Events.ITERATION_COMPLETED)
        def note(engine):
            log.append(engine.state.iteration)
            if engine.state.iteration == 1:
                own.update(best=copy.deepcopy(model.state_dict()), decayed=True)
            own["stop"] |= engine.state.iteration == 2
            if own["stop"]:
                engine.terminate()

        trainer.run(batches())
        return log, own

    best = dict(start(now=100)[1]["best"])
    expected = {"best": best, "decayed": True, "stop": False, "began": 200}
    assert_identical(start(now=200), ([1, 2, 3, 4], expected))


def test_a_flag_that_a_signal_has_set_is_not_saved(tmp_path):
    def start():
        trainer, asked = trainer_in(tmp_path)[0], SimpleNamespace(to_stop=False)
        signal.signal(signal.SIGUSR2, lambda *_: setattr(asked, "to_stop", True))
        trainer.on(Events.ITERATION_STARTED(once=1))(lambda: signal.raise_signal(signal.SIGUSR2))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: asked.to_stop and trainer.terminate())
        return trainer.run(batches(), max_epochs=3).iteration

    try:
        assert (start(), start()) == (4, 12)
    finally:
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)


def test_a_loop_of_runs_that_would_train_nothing_is_refused(tmp_path):
    trainer = trainer_in(tmp_path)[0]
    trainer.run(batches())
    with pytest.raises(RuntimeError, match=r"max_epochs=epoch \+ 1"):
        trainer.run(batches())


def test_no_batch_that_the_script_keeps_and_no_text_is_stored(tmp_path):
    model, data, kept = mlp(), batches(), {"word": ""}
    stepper = tb.Stepper(model, sgd(model))
    steps, rows, values, shown = [], [], [], None

    def step(engine, batch):
        steps.append(batch[0].clone()), rows.append(batch[0][0].clone())
        values.extend(batch[0].flatten().tolist())
        kept.setdefault("first", batch[0][0].clone())
        engine.state.latest, kept["word"] = batch[0].clone(), "MADEUP-WORD"
        with stepper.forward():
            loss = F.cross_entropy(model(batch[0]), batch[1])
        stepper.backward(loss)

    def keep_one(engine):
        nonlocal shown
        shown = engine.state.batch[0][0]

    stepper.attach(trainer := Engine(step))
    trainer.add_event_handler(Events.ITERATION_COMPLETED, keep_one)
    tb.AutoResume(tmp_path).attach(trainer)
    trainer.run(data)
    stored = max(tmp_path.glob("*.pt")).read_bytes()
    assert model[0].weight.detach().numpy().tobytes() in stored
    assert not any(x[0].numpy().tobytes() in stored for x, _ in data)
    assert struct.pack(">d", data[0][0][0, 0]) not in stored
    assert b"MADEUP-WORD" not in stored


def test_a_list_of_the_weights_still_holds_the_weights(tmp_path):
    for stop_at in (2, 99):
        trainer, model = trainer_in(tmp_path, stop_at)
        weights = list(model.parameters())
        trainer.on(Events.ITERATION_STARTED)(lambda _, own=weights: len(own))
        trainer.run(batches())
    assert list(map(id, weights)) == list(map(id, model.parameters()))


class Shards(Dataset):
    """Its number says which shard it has loaded."""

    number, shard = None, None

    def __len__(self):
        return 32

    def __getitem__(self, index):
        if self.number != index // 16:
            self.number, self.shard = index // 16, batches([16, 16])[index // 16]
        return self.shard[0][index % 16], self.shard[1][index % 16]


def forever(loader):
    while True:
        yield from loader


def shuffled(**options):
    return DataLoader(TensorDataset(*joined(batches([4] * 5))), 4, shuffle=True, **options)


def end_workers(data):
    """Left to the garbage collector, each would be waited for in vain, for seconds."""
    if (iterator := getattr(data, "_iterator", None)) is not None:
        iterator._shutdown_workers()


DATA = {
    "shards": lambda: DataLoader(Shards(), 4),
    "endless": lambda: forever(shuffled()),
    "persistent": lambda: shuffled(num_workers=1, persistent_workers=True),
}


@pytest.mark.parametrize("stop_at", [3, 5, 7, 12])
@pytest.mark.parametrize("kind", DATA)
@pytest.mark.matrix
def test_the_data_goes_on_in_the_same_order(kind, stop_at, tmp_path):
    def go(folder, stop_at=99):
        trainer, model = trainer_in(folder, stop_at)
        trainer.run(data := DATA[kind](), max_epochs=3, epoch_length=5)
        end_workers(data)
        return model

    go(tmp_path / "parts", stop_at)
    assert_identical(go(tmp_path / "parts"), go(tmp_path / "whole"))


class Noisy(TensorDataset):
    def __getitem__(self, index):
        x, y = super().__getitem__(index)
        return x + torch.rand(()), y


def test_persistent_workers_that_draw_are_named_at_the_restart(tmp_path):
    def go(stop_at):
        loader = DataLoader(Noisy(*joined(batches())), 8, num_workers=1, persistent_workers=True)
        trainer_in(tmp_path, stop_at)[0].run(loader, max_epochs=2)
        end_workers(loader)

    go(4)
    with pytest.warns(UserWarning, match="persistent workers keep an RNG state"):
        go(99)


@pytest.mark.parametrize("skip", [False, True])
def test_an_epoch_that_was_ended_with_the_run_stays_ended(skip, tmp_path):
    def go(folder, stop_at=99):
        (trainer, model), ends = trainer_in(folder, stop_at), Log()
        trainer.on(Events.ITERATION_COMPLETED(once=3))(lambda: trainer.terminate_epoch(skip))
        trainer.on(Events.EPOCH_COMPLETED)(lambda: ends.append(trainer.state.iteration))
        trainer.run(shuffled(), max_epochs=2)
        return model, list(ends)

    go(tmp_path / "parts", 3)
    assert_identical(go(tmp_path / "parts"), go(tmp_path / "whole"))


def test_an_object_that_cannot_be_made_again_is_named(tmp_path):
    class Counter:
        def __init__(self):
            self.count, self.lock = 0, threading.Lock()

    class Late(nn.Linear):
        def forward(self, x):
            vars(self).setdefault("counter", Counter()).count += 1
            return super().forward(x)

    trainer_in(tmp_path, 2, Late(4, 3))[0].run(batches())
    with pytest.warns(UserWarning, match=r"model\.counter\.count.* did not come back"):
        trainer_in(tmp_path, 99, Late(4, 3))[0].run(batches())


def test_a_large_array_that_a_dry_run_changes_is_an_error():
    model, large = mlp(), np.zeros(17 << 20, np.float32)

    def loss_fn(logits, y):
        large[:] += 1
        return F.cross_entropy(logits, y)

    with pytest.raises(RuntimeError, match="'large' was changed in place"):
        tb.lr_find(tb.create_trainer(model, sgd(model), loss_fn), batches(), steps=2)


def test_what_an_evaluators_handler_sets_outside_the_model_stays():
    model, loss_fn, settings = mlp(), nn.CrossEntropyLoss(), {"best": 0}
    model.settings = settings
    trainer, evaluator = tb.create_trainer(model, sgd(model), loss_fn), tb.create_evaluator(model)
    tb.Validate(evaluator, batches()).attach(trainer)

    @evaluator.on(Events.COMPLETED)
    def decide():
        settings["best"], loss_fn.label_smoothing = 1, 0.5

    trainer.run(batches())
    assert (settings["best"], loss_fn.label_smoothing) == (1, 0.5)


def test_a_run_that_is_skipped_leaves_the_counter_of_the_scripts_loop_alone(tmp_path):
    def script(stop_at):
        trainer, stage = trainer_in(tmp_path, stop_at)[0], 0
        trainer.on(Events.EPOCH_STARTED)(lambda: stage)
        while stage < 3 and trainer.state.iteration != stop_at:
            trainer.run(batches(), max_epochs=stage + 1)
            stage += 1
        return trainer.state.iteration

    assert (script(10), script(99)) == (10, 12)


@pytest.mark.parametrize("event", [Events.STARTED, Events.ITERATION_STARTED(once=1)])
def test_a_history_that_a_handler_makes_comes_back_as_it_was(event, tmp_path):
    for stop_at in (2, 99):
        trainer = trainer_in(tmp_path, stop_at)[0]
        trainer.on(event)(lambda e: setattr(e.state, "history", defaultdict(list)))
        trainer.on(Events.ITERATION_COMPLETED)(
            lambda e: e.state.history[e.state.iteration // 3].append(e.state.iteration)
        )
        trainer.run(batches())
    assert trainer.state.history == {0: [1, 2], 1: [3, 4]}


def test_a_frozen_config_is_not_written_to():
    class Frozen(dict):
        def clear(self):
            raise TypeError

    model = mlp()
    model.config = Frozen(size=3)
    with tb.preserve_state(model):
        model(torch.ones(4))
    assert model.config == {"size": 3}


def test_a_text_of_the_script_comes_back_and_is_not_in_the_file(tmp_path):
    def go(folder, stop_at=99):
        (trainer, _), config, history = trainer_in(folder, stop_at), {"stage": "warm-up"}, []

        @trainer.on(Events.EPOCH_COMPLETED)
        def note():
            history.append({"epoch": trainer.state.epoch, "stage": config["stage"]})
            config["stage"] = "MADEUP-STAGE"

        trainer.run(batches([4] * 3), max_epochs=4)
        return history

    go(tmp_path / "parts", 8)
    assert not any(b"MADEUP" in file.read_bytes() for file in tmp_path.rglob("*.pt"))
    assert go(tmp_path / "parts") == go(tmp_path / "whole")


Stage = Enum("Stage", "FIRST SECOND")


def test_a_member_of_an_enum_comes_back(tmp_path):
    def go(stop_at):
        (trainer, _), now = trainer_in(tmp_path, stop_at), SimpleNamespace(stage=Stage.FIRST)
        trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: setattr(now, "stage", Stage.SECOND))
        trainer.run(batches([4] * 5))
        return now.stage

    go(3)
    assert go(99) is Stage.SECOND


Transition = namedtuple("Transition", "x number")


def with_pool(folder, stop_at=99, *, is_saved):
    torch.manual_seed(0)
    model, pool = mlp(), SimpleNamespace(size=0, items=deque(maxlen=50), path=None)
    optimizer = sgd(model)

    def step(engine, batch):
        pool.size += 1
        pool.items.append(Transition(batch[0], f"batch {pool.size}"))
        optimizer.zero_grad()
        model(pool.items[torch.randint(pool.size, ())].x).square().mean().backward()
        optimizer.step()

    trainer = Engine(step)
    tb.AutoResume(folder, extra={"pool": pool.items} if is_saved else {}).attach(trainer)
    trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at), trainer.terminate)
    trainer.run(batches([4] * 5), max_epochs=3)
    return model, list(pool.items)


def test_a_pool_of_samples_is_named_and_starts_afresh_with_its_count(tmp_path):
    with_pool(tmp_path, 7, is_saved=False)
    with pytest.warns(UserWarning, match=r"'pool\.items' did not come back.*extra="):
        assert len(with_pool(tmp_path, is_saved=False)[1]) == 8


def test_in_extra_it_is_saved_whole(tmp_path):
    with_pool(tmp_path / "parts", 7, is_saved=True)
    found, wanted = (with_pool(tmp_path / name, is_saved=True) for name in ("parts", "whole"))
    assert_identical(found[0], wanted[0])
    assert [item.number for item in found[1]] == [item.number for item in wanted[1]]


def test_an_iterator_in_the_step_is_named_at_the_restart(tmp_path):
    def go(stop_at):
        model, unlabelled = mlp(), forever(shuffled())
        optimizer = sgd(model)

        def step(engine, batch):
            optimizer.zero_grad()
            model(next(unlabelled)[0]).mean().backward()
            optimizer.step()

        tb.AutoResume(tmp_path).attach(trainer := Engine(step))
        trainer.add_event_handler(Events.ITERATION_COMPLETED(once=stop_at), trainer.terminate)
        trainer.run(batches([4] * 5))

    go(3)
    with pytest.warns(UserWarning, match="'unlabelled' did not come back"):
        go(99)


@pytest.mark.parametrize("form", ["patient {} has had a fever", "scans/patient-{}.png"])
def test_the_few_hardest_samples_are_not_stored_by_their_texts(form, tmp_path):
    (trainer, _), hardest, tasks = trainer_in(tmp_path), {}, {}
    data = [(x, y, [form.format(at), f"task {at % 2}"]) for at, (x, y) in enumerate(batches())]
    trainer.on(Events.ITERATION_COMPLETED)(lambda e: vars(e.state).update(batch=e.state.whole))

    @trainer.on(Events.ITERATION_STARTED)
    def note(engine):
        engine.state.whole, engine.state.batch = engine.state.batch, engine.state.batch[:2]
        text, task = engine.state.whole[2]
        tasks[task] = tasks[f"epoch_{engine.state.iteration}.png"] = engine.state.iteration
        if engine.state.iteration == 1:
            hardest[text] = 2.5

    trainer.run(data)
    [stored] = (file.read_bytes() for file in tmp_path.glob("*.pt"))
    assert b"patient" not in stored
    assert b"task 1" in stored
