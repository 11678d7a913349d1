"""Steps that draw more data from iterators of their own, against one big batch of all of it."""

import copy
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch.nn.utils import parameters_to_vector as flat

import ignite_tb_ext as tb
from tests.engine.test_misleading_losses import WINDOW, masked, network, own_trainer, ragged
from tests.support import joined

LOSSES = {
    "two means": lambda p, y, q, u: F.mse_loss(p, y) + masked(q, u),
    "a sum of the batch": lambda p, y, q, u: p.square().sum() / 10 + F.mse_loss(q, u),
    "a sum of the drawn": lambda p, y, q, u: F.mse_loss(p, y) + q.square().sum() / 10,
    "a folded mask": lambda p, y, q, u: ((p - y).abs() * (y.gt(0).double() / y.gt(0).sum())).sum(),
}


class Forever:
    def __init__(self, items):
        self.items, self.iterator = items, iter(items)

    def __next__(self):
        try:
            return next(self.iterator)
        except StopIteration:
            self.iterator = iter(self.items)
            return next(self.iterator)


def unlabelled():
    return [joined([batch, batch[::-1]]) for batch in ragged(1)[::-1]]


def in_a_variable(items, trainer):
    iterator = iter(items)
    return lambda: next(iterator)


def in_a_list(items, trainer):
    iterators = [iter(items[::2]), (item for item in items[1::2])]
    return lambda: next(iterators[1 - trainer().state.iteration % 2])


def in_a_tuple(items, trainer):
    holder = SimpleNamespace(iterators=(iter(items),))
    return lambda: next(holder.iterators[0])


def on_the_state(items, trainer):
    trainer().state.more = iter(items)
    return lambda: next(trainer().state.more)


def of_its_own_class(items, trainer):
    iterator = Forever(items)
    return lambda: next(iterator)


def on_first_use(items, trainer):
    holder = SimpleNamespace(iterator=None)

    def draw():
        holder.iterator = holder.iterator or iter(items)
        return next(holder.iterator)

    return draw


def through_a_stepper(model, loss_of):
    stepper = tb.Stepper(model, torch.optim.SGD(model.parameters(), 0.02))

    def step(engine, batch):
        with stepper.forward():
            loss = loss_of(batch)
        return stepper.backward(loss)

    stepper.attach(trainer := Engine(step))
    return trainer


def through_a_loss_fn(model, loss_of):
    def loss_fn(p, y):
        return loss_of((None, y), p)

    return tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0.02), loss_fn)


def script(loss, held=in_a_variable, make=own_trainer):
    torch.manual_seed(0)
    model = network()

    def loss_of(batch, p=None):
        x, u = draw()
        return loss(model(batch[0]) if p is None else p, batch[1], model(x), u)

    trainer = make(model, loss_of)
    draw = held(unlabelled(), lambda: trainer)
    tb.GradientAccumulation(WINDOW).attach(trainer)
    return model, trainer


def errors_of(loss, model, trainer):
    data, more, errors = ragged(), unlabelled(), []

    @trainer.on(tb.StepEvents.BACKWARD_COMPLETED)
    def compare():
        window = slice(WINDOW * len(errors), WINDOW * (len(errors) + 1))
        (x, y), (other, u), twin = joined(data[window]), joined(more[window]), copy.deepcopy(model)
        with torch.enable_grad():
            whole = loss(twin(x), y, twin(other), u)
            wanted = flat(torch.autograd.grad(whole, list(twin.parameters())))
        found = flat(p.grad for p in model.parameters())
        errors.append(float((found - wanted).norm() / wanted.norm()))

    trainer.run(data)
    assert len(errors) == len(data) // WINDOW
    return errors


@pytest.mark.parametrize("make", [own_trainer, through_a_stepper, through_a_loss_fn])
@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
@pytest.mark.matrix
def test_each_update_is_one_big_batchs(loss, make):
    assert max(errors_of(loss, *script(loss, make=make))) < 1e-12


@pytest.mark.parametrize("held", [in_a_list, in_a_tuple, on_the_state, of_its_own_class])
def test_wherever_the_iterator_is_held(held):
    loss = LOSSES["a sum of the drawn"]
    assert max(errors_of(loss, *script(loss, held))) < 1e-12


@pytest.mark.parametrize("held", [in_a_variable, in_a_list, in_a_tuple, of_its_own_class])
@pytest.mark.matrix
def test_a_dry_run_leaves_the_items(held):
    model, trainer = script(loss := LOSSES["two means"], held)
    tb.lr_find(trainer, ragged(), steps=2, end_lr=1e-3)
    assert max(errors_of(loss, model, trainer)) < 1e-12


def test_an_iterator_that_the_first_batch_makes_is_fine_if_that_batch_was_weighed_right():
    def loss(p, y, q, u):
        return F.mse_loss(p, y) + 0 * q.sum()

    assert max(errors_of(loss, *script(loss, on_first_use))) < 1e-12


@pytest.mark.parametrize("loss", LOSSES.values(), ids=LOSSES)
def test_a_first_batch_that_makes_an_iterator_and_needs_repeating_is_refused(loss):
    model, trainer = script(loss, on_first_use)
    before = flat(model.parameters()).clone()
    with pytest.raises(ValueError, match="Make that iterator before the run"):
        trainer.run(ragged())
    assert flat(model.parameters()).equal(before)


def test_a_loss_that_compares_the_drawn_samples_is_refused():
    def contrastive(p, y, q, u):
        return F.mse_loss(p, y) + F.cross_entropy(q @ u.T, torch.arange(len(q)))

    model, trainer = script(contrastive)
    before = flat(model.parameters()).clone()
    with pytest.raises(ValueError, match="cannot be combined"):
        trainer.run(ragged())
    assert flat(model.parameters()).equal(before)


def test_a_step_whose_engine_only_counts():
    model, data = network(), iter(ragged())
    twin = copy.deepcopy(model)

    def loss(model, x, y):
        return F.mse_loss(p := model(x), y) + p.square().sum() / 10

    trainer = own_trainer(model, lambda _: loss(model, *next(data)))
    tb.GradientAccumulation(WINDOW).attach(trainer)
    trainer.run(range(WINDOW))
    loss(twin, *joined(ragged()[:WINDOW])).backward()
    torch.optim.SGD(twin.parameters(), 0.02).step()
    torch.testing.assert_close(flat(model.parameters()), flat(twin.parameters()))
    assert type(data) is type(iter([]))
