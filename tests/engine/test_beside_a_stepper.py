"""What a step function does beside its `Stepper`, while batches are combined or scaled."""

import math
import queue
import signal
import sys
import threading
from contextlib import suppress
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext.engine.exported import exported_weights
from tests.support import batches, joined, mlp, plain_loop, relative_error, sgd, values

DATA = batches()


def run(step, *handlers, data=DATA, epochs=1):
    trainer = Engine(step)
    for handler in handlers:
        handler.attach(trainer)
    return trainer.run(data, max_epochs=epochs)


def train_on(stepper, batch, between=lambda loss: None):
    with stepper.forward():
        loss = F.cross_entropy(stepper.model(batch[0]), batch[1])
    between(loss)
    return stepper.backward(loss)


def assert_as_big_batches(model, windows):
    plain = mlp()
    plain_loop(plain, sgd(plain), F.cross_entropy, list(map(joined, windows)))
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


@pytest.mark.parametrize("place", ["before", "between", "after"])
def test_a_zero_grad_that_is_left_in_the_step_loses_nothing(place):
    stepper = tb.Stepper(model := mlp(), sgd(model))

    def clear_if(here, *_):
        if here == place:
            model.zero_grad()

    def step(engine, batch):
        clear_if("before")
        train_on(stepper, batch, partial(clear_if, "between"))
        clear_if("after")

    run(step, stepper, tb.GradientAccumulation(3))
    assert_as_big_batches(model, [DATA[:3], DATA[3:]])


def test_a_checkpoint_has_the_window_that_a_handler_has_cleared(tmp_path):
    def start(**length):
        trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
        trainer.add_event_handler(Events.ITERATION_COMPLETED, lambda: model.zero_grad())
        trainer.add_event_handler(Events.ITERATION_COMPLETED(**length), lambda e: e.terminate())
        for handler in (tb.GradientAccumulation(4), tb.AutoResume(tmp_path)):
            handler.attach(trainer)
        trainer.run(DATA)
        return model

    start(once=2)
    assert_as_big_batches(start(once=9), [DATA])


@pytest.mark.parametrize(
    "edit",
    [
        lambda model: model.zero_grad(set_to_none=False),
        lambda model: nn.utils.clip_grad_norm_(model.parameters(), 0.01),
        lambda model: (model.zero_grad(), model(DATA[0][0]).sum().backward()),
    ],
)
def test_an_edit_of_a_window_that_is_open_is_refused(edit):
    stepper = tb.Stepper(model := mlp(), sgd(model))
    with pytest.raises(RuntimeError, match="between two batches of one update"):
        run(lambda _, x: (train_on(stepper, x), edit(model)), stepper, tb.GradientAccumulation(2))


def test_a_write_that_changes_no_value_is_no_edit():
    stepper = tb.Stepper(model := mlp(), sgd(model))
    measure = partial(nn.utils.clip_grad_norm_, list(model.parameters()), math.inf)
    run(lambda _, x: (train_on(stepper, x), measure()), stepper, tb.GradientAccumulation(2))
    assert_as_big_batches(model, [DATA[:2], DATA[2:]])


def test_clipping_that_first_acts_in_a_later_window_is_named():
    stepper = tb.Stepper(model := mlp(), sgd(model))

    def step(engine, batch):
        train_on(stepper, batch)
        nn.utils.clip_grad_norm_(model.parameters(), 0.01 if stepper.updates else 1e9)

    with pytest.warns(UserWarning, match="between two batches of one update"):
        run(step, stepper, tb.GradientAccumulation(2))


def test_a_layer_that_is_frozen_and_cleared_inside_a_window_stays():
    stepper = tb.Stepper(model := mlp(), sgd(model))

    def step(engine, batch):
        train_on(stepper, batch)
        model[0].requires_grad_(False).zero_grad()

    run(step, stepper, tb.GradientAccumulation(2))
    assert model[0].weight.equal(mlp()[0].weight)


def test_networks_that_share_an_encoder_each_keep_their_own_window():
    def encoder_after(data, *handlers):
        encoder = mlp(outputs=5)
        models = [nn.Sequential(encoder, mlp(inputs=5, seed=seed)) for seed in (1, 2)]
        steppers = [tb.Stepper(m, sgd(m, 1e-3), name) for m, name in zip(models, "ab", strict=True)]
        run(lambda _, x: [train_on(s, x) for s in steppers], *steppers, *handlers, data=data)
        return encoder[0].weight - mlp(outputs=5)[0].weight

    accumulated = encoder_after(DATA, tb.GradientAccumulation(4))
    torch.testing.assert_close(accumulated, encoder_after([joined(DATA)]), rtol=0, atol=1e-7)


@pytest.mark.parametrize("make", [tb.MixedPrecision, partial(tb.GradientAccumulation, 2)])
@pytest.mark.parametrize("has_own_pass", [False, True])
def test_an_update_by_hand_needs_a_backward_pass_of_its_own(make, has_own_pass):
    stepper, centres = tb.Stepper(model := mlp(), sgd(model)), nn.Embedding(3, 3)
    optimizer = sgd(centres)

    def step(engine, batch):
        with stepper.forward():
            loss = F.mse_loss(model(batch[0]), centres(batch[1]))
        stepper.backward(loss)
        if has_own_pass:
            optimizer.zero_grad()
            centres.weight.square().sum().backward()
        optimizer.step()

    if has_own_pass:
        assert run(step, stepper, make()).iteration == 4
    else:
        with pytest.raises(RuntimeError, match="both optimizers, in a list"):
            run(step, stepper, make())


@pytest.mark.parametrize("guard", [lambda e: e.terminate(), lambda _: sys.exit(1)])
@pytest.mark.parametrize("has_stepper", [False, True])
def test_a_guard_against_nan_does_not_end_the_run_in_an_experiment(guard, has_stepper):
    stepper = tb.Stepper(model := mlp(), optimizer := sgd(model))
    data = [(x, y.index_fill(0, torch.arange(7), -100)) for x, y in DATA]

    def step(engine, batch):
        def check(loss):
            if not math.isfinite(loss.item()):
                guard(engine)

        if has_stepper:
            return train_on(stepper, batch, check)
        check(loss := F.cross_entropy(model(batch[0]), batch[1]))
        optimizer.zero_grad()
        loss.backward()
        return optimizer.step()

    run(step, *[stepper] * has_stepper, tb.GradientAccumulation(2), data=data)
    assert_as_big_batches(model, [data[:2], data[2:]])


def test_an_experiment_leaves_other_threads_and_signals_alone():
    stepper, waiting = tb.Stepper(model := mlp(), sgd(model)), queue.Queue()
    waiting.put("item")

    def step(engine, batch):
        if len(batch[0]) < 8:  # in an experiment
            (reader := threading.Thread(target=waiting.get, args=(False,))).start()
            reader.join()
            signal.raise_signal(signal.SIGUSR1)
        train_on(stepper, batch)

    trainer = Engine(step)
    for handler in (stepper, tb.GradientAccumulation(2)):
        handler.attach(trainer)
    before = signal.signal(signal.SIGUSR1, lambda *_: trainer.terminate())
    waiting.queue.extend(range(1000))
    try:
        assert trainer.run(DATA).iteration == 1
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert "item" not in waiting.queue


def test_a_step_that_polls_a_queue_is_still_checked():
    stepper, orders = tb.Stepper(model := mlp(), sgd(model)), queue.Queue()

    def step(engine, batch):
        with suppress(queue.Empty):
            orders.get_nowait()
        with stepper.forward():
            loss = F.cross_entropy(model(batch[0]), batch[1], reduction="none").sum()
        stepper.backward(loss)

    run(step, stepper, tb.GradientAccumulation(4))
    plain = mlp()
    plain_loop(plain, sgd(plain), nn.CrossEntropyLoss(reduction="sum"), [joined(DATA)])
    torch.testing.assert_close(model.state_dict(), plain.state_dict())


def test_an_experiment_takes_nothing_from_a_queue():
    stepper, waiting, taken = tb.Stepper(model := mlp(), sgd(model)), queue.Queue(), []
    for number in range(50):
        waiting.put(number)

    def step(engine, batch):
        taken.append(waiting.get())
        train_on(stepper, batch)

    run(step, stepper, tb.GradientAccumulation(2))
    assert taken == [0, 1, 2, 3]


def test_losses_may_be_added_up_in_place(sink):
    steppers = [tb.Stepper(model := mlp(), sgd(model), name) for name in "ab"]
    own = []

    def step(engine, batch):
        total = train_on(steppers[0], batch, lambda loss: own.append(loss.item()))
        total += train_on(steppers[1], batch)

    run(step, *steppers, tb.LossLogger(sink, every=1))
    assert values(sink.scalars["train/a_loss"]) == own


def summed(model, batch):
    """Its passes have to be repeated, once the experiment has found its weight."""
    return F.cross_entropy(model(batch[0]), batch[1], reduction="sum") / 8


def test_a_batch_may_be_passed_over_after_its_forward_pass():
    stepper = tb.Stepper(model := mlp(), sgd(model))

    def step(engine, batch):
        with stepper.forward():
            loss = summed(model, batch)
        if engine.state.iteration != 2:
            stepper.backward(loss)

    run(step, stepper, tb.GradientAccumulation(3))
    assert_as_big_batches(model, [[DATA[0], *DATA[2:]]])


def test_a_repeated_pass_has_its_own_networks_penalty():
    steppers = [tb.Stepper(m := mlp(seed=at), sgd(m), name) for at, name in enumerate("ab")]

    def penalty(model):
        return model[0].weight.square().sum()

    def step(engine, batch):
        losses = []
        for stepper in steppers:
            with stepper.forward():
                losses.append(summed(stepper.model, batch))
        for stepper, loss in zip(steppers, losses, strict=True):
            stepper.backward(loss)

    controls = tb.GradientAccumulation(4), tb.Regularizer(lambda step: penalty(step.model))
    run(step, *steppers, *controls)
    plain = mlp()
    plain_loop(plain, sgd(plain), lambda *x: F.cross_entropy(*x) + penalty(plain), [joined(DATA)])
    torch.testing.assert_close(steppers[0].model.state_dict(), plain.state_dict())


def test_a_hook_of_torchs_that_clips_is_refused():
    trainer = tb.create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    model[0].weight.register_hook(partial(torch.clamp, min=-1, max=1))
    tb.MixedPrecision().attach(trainer)
    with pytest.raises(RuntimeError, match="has a hook that clips"):
        trainer.run(DATA)


def test_a_model_that_goes_through_numpy_has_its_mean_loss():
    class Model(nn.Sequential):
        def forward(self, x, labels):
            logits = super().forward(x)
            return {"loss": F.cross_entropy(logits, labels), "scores": logits.numpy()}

    data = batches((8, 3))
    evaluator = tb.create_evaluator(Model(*mlp()), {"loss": tb.WeightedMean()})
    metrics = evaluator.run([{"x": x, "labels": y} for x, y in data]).metrics
    x, y = joined(data)
    assert metrics["loss"] == pytest.approx(F.cross_entropy(mlp()(x), y).item())


def test_tied_weights_are_exported_once():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4))
    model[1].weight = model[0].weight
    weights = exported_weights(model)
    assert weights["0.weight"].data_ptr() == weights["1.weight"].data_ptr()


@pytest.mark.parametrize("factor", [1, 1e-3, 1e-9])
@pytest.mark.parametrize("other", ["weights", "mean", "sum"])
def test_a_sum_over_the_batch_size_stays_a_mean_beside_another_term(other, factor):
    def trained(data, *handlers):
        model, size = mlp(dtype=torch.float64), len(data[0][0])

        def loss_fn(output, y):
            part = model[0].weight if other == "weights" else output
            term = part.square().mean() if other == "mean" else part.square().sum()
            return F.cross_entropy(output, y, reduction="sum") / size + factor * term

        trainer = tb.create_trainer(model, sgd(model, 1e-3), loss_fn)
        for handler in handlers:
            handler.attach(trainer)
        trainer.run(data, max_epochs=10)
        first = mlp(dtype=torch.float64).state_dict()
        return {name: weight - first[name] for name, weight in model.state_dict().items()}

    data = batches([6] * 4, torch.float64)
    assert relative_error(trained(data, tb.GradientAccumulation(4)), trained([joined(data)])) < 0.01
