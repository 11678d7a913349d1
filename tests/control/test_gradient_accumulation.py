from functools import partial

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from ignite.handlers import Checkpoint
from torch import nn

from ignite_tb_ext import GradientAccumulation, LossLogger, StepEvents, Stepper, create_trainer
from tests.support import (
    assert_identical,
    batches,
    gradients_of,
    joined,
    mlp,
    plain_loop,
    relative_error,
    sgd,
    steps,
)

DOUBLE = torch.float64
CLASS_WEIGHTS = torch.tensor([0.0, 1.5, 7.0], dtype=DOUBLE)


def accumulating(window, model=None, loss_fn=F.cross_entropy, drop_last=False, **options):
    model = model or mlp(dtype=DOUBLE)
    trainer = create_trainer(model, sgd(model), loss_fn, **options)
    GradientAccumulation(window, drop_last=drop_last).attach(trainer)
    return trainer, model


def assert_matches(model, windows, loss_fn=F.cross_entropy, build=partial(mlp, dtype=DOUBLE)):  # noqa: B008
    """The whole change of the weights is that of the plain loop on each window as one batch."""
    expected, start = build(), build().state_dict()
    plain_loop(expected, sgd(expected), loss_fn, map(joined, windows))
    ours, theirs = (
        {name: value.cpu() - start[name] for name, value in each.state_dict().items()}
        for each in (model, expected)
    )
    assert relative_error(ours, theirs) < 1e-12


def tokens(real_lengths):
    """One batch for each length: 2 sequences of 6 positions, padded with -100."""
    generator = torch.Generator().manual_seed(2)
    for length in real_lengths:
        y = torch.randint(3, (2, 6), generator=generator)
        y[:, length:] = -100
        yield torch.randn(2, 6, 4, generator=generator, dtype=DOUBLE), y


def masked_mean(logits, y):
    """A loss whose denominator only its author knows, and that is 0/0 on padding alone."""
    each = F.cross_entropy(logits.transpose(1, 2), y.clamp(min=0), reduction="none")
    return (each * (y >= 0)).sum() / (y >= 0).sum()


@pytest.mark.parametrize(
    "loss_fn",
    [
        F.cross_entropy,
        nn.CrossEntropyLoss(label_smoothing=0.1),
        nn.CrossEntropyLoss(ignore_index=1),
        nn.CrossEntropyLoss(CLASS_WEIGHTS),
        nn.CrossEntropyLoss(CLASS_WEIGHTS + 1, ignore_index=0, label_smoothing=0.1),
        nn.NLLLoss(CLASS_WEIGHTS),
        partial(F.cross_entropy, weight=CLASS_WEIGHTS, ignore_index=2),
        nn.CrossEntropyLoss(reduction="sum"),
        partial(F.nll_loss, reduction="sum"),
        lambda logits, y: (logits[:, 0] - y).square().mean(),
    ],
    ids=range(10),
)
def test_unequal_batches_match_one_big_batch(loss_fn):
    data = batches((32, 32, 32, 4, 1, 9, 40, 1), DOUBLE)
    trainer, model = accumulating(4, loss_fn=loss_fn)
    trainer.run(data)
    assert_matches(model, [data[:4], data[4:]], loss_fn)


def test_matches_on_the_device(device):
    data = batches((32, 32, 32, 4, 3), DOUBLE)
    trainer, model = accumulating(4, mlp(dtype=DOUBLE).to(device), device=device)
    trainer.run(data)
    assert_matches(model, [data[:4], data[4:]])


def test_class_probabilities_count_by_sample():
    data = [(x, x[:, :3].softmax(1)) for x, _ in batches((7, 2), DOUBLE)]
    trainer, model = accumulating(2, loss_fn=(loss_fn := nn.CrossEntropyLoss(CLASS_WEIGHTS)))
    trainer.run(data)
    assert_matches(model, [data], loss_fn)


@pytest.mark.parametrize("lengths", [(6, 1, 3), (0, 2, 5), (4, 0, 1), (5, 1, 0), (0, 0, 2)])
class TestPadding:
    def test_ignore_index(self, lengths):
        data = list(tokens(lengths))
        trainer, model = accumulating(3, model_transform=lambda out: out.transpose(1, 2))
        assert trainer.run(data).output.isfinite()
        assert_matches(model, [data], masked_mean)

    @pytest.mark.parametrize("as_type", [int, torch.as_tensor])
    def test_batch_weight(self, lengths, as_type):
        data = list(tokens(lengths))
        trainer, model = accumulating(
            3, loss_fn=masked_mean, batch_weight=lambda x, y: as_type((y >= 0).sum())
        )
        trainer.run(data)
        assert_matches(model, [data], masked_mean)

    @pytest.mark.parametrize("reduction", ["mean", "sum"])
    def test_a_model_that_gives_its_own_total_and_count(self, lengths, reduction):
        data, model = list(tokens(lengths)), mlp(dtype=DOUBLE)
        stepper = Stepper(model, sgd(model), reduction=reduction)

        def summed(logits, y):
            return F.cross_entropy(logits.transpose(1, 2), y, reduction="sum")

        def step(engine, batch):
            with stepper.forward():
                total, count = summed(model(batch[0]), batch[1]), int((batch[1] >= 0).sum())
            loss = total if reduction == "sum" else total / max(count, 1)
            return stepper.backward(loss, weight=count)

        trainer = Engine(step)
        GradientAccumulation(3).attach(trainer)
        stepper.attach(trainer)
        trainer.run(data)
        assert_matches(model, [data], summed if reduction == "sum" else masked_mean)


def test_a_window_with_nothing_to_count_has_zero_gradients_and_logs_no_loss(sink):
    trainer, model = accumulating(2, loss_fn=masked_mean, batch_weight=lambda x, y: (y >= 0).sum())
    LossLogger(sink, every=1).attach(trainer)
    trainer.run(list(tokens((0, 0, 0))))
    assert_identical(model, mlp(dtype=DOUBLE))
    assert steps(sink.scalars.get("train/loss", [])) == []


class Experts(nn.Module):
    """The sign of the first feature picks the layer; the third layer is never used."""

    def __init__(self):
        super().__init__()
        self.experts = nn.ModuleList(mlp(dtype=DOUBLE, seed=seed) for seed in range(3))

    def forward(self, x):
        return torch.stack([self.experts[int(row[0] > 0)](row) for row in x])


def test_parameters_that_only_some_batches_reach():
    (a, y), (b, z) = batches((5, 3), DOUBLE)
    data = [(a.abs(), y), (-b.abs(), z)]
    trainer, model = accumulating(2, Experts())
    trainer.run(data)
    assert_matches(model, [data], build=Experts)
    assert model.experts[2][0].weight.grad is None


def test_sparse_gradients():
    def build():
        torch.manual_seed(0)
        return nn.Sequential(nn.Embedding(9, 4, sparse=True), nn.Linear(4, 3)).double()

    data = [(torch.randint(9, y.shape), y) for _, y in tokens((2, 0, 6))]
    trainer, model = accumulating(3, build(), masked_mean, batch_weight=lambda x, y: (y >= 0).sum())
    trainer.run(data)
    assert model[0].weight.grad.is_sparse
    assert_matches(model, [data], masked_mean, build)


def test_equal_batches_give_the_usual_loop_bit_for_bit():
    trainer, ours = accumulating(3, mlp())
    trainer.run(batches([8] * 3))
    optimizer = sgd(theirs := mlp())
    for x, y in batches([8] * 3):
        (F.cross_entropy(theirs(x), y) / 3).backward()
    optimizer.step()
    assert_identical(ours, theirs)


class Stream:
    """Data of unknown length."""

    def __init__(self, data):
        self.data = data

    def __iter__(self):
        return iter(self.data)


DATA = batches((8, 3, 5, 7, 2), DOUBLE)


@pytest.mark.parametrize("source", [list, Stream])
@pytest.mark.parametrize("window", [3, 9])
def test_short_last_window_matches_one_big_batch_before_the_epoch_ends(window, source):
    model = mlp(dtype=DOUBLE)
    trainer = create_trainer(model, sgd(model), F.cross_entropy)
    epoch = [DATA[:3], DATA[3:]] if window == 3 else [DATA]

    @trainer.on(Events.EPOCH_COMPLETED)  # added first, and still sees the updated model
    def check(engine):
        assert_matches(model, epoch * engine.state.epoch)

    GradientAccumulation(window).attach(trainer)
    assert trainer.run(source(DATA), max_epochs=2).iteration == 10


@pytest.mark.parametrize("skip", [False, True])
def test_terminate_epoch_applies_the_short_window(skip):
    trainer, model = accumulating(3)
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: trainer.terminate_epoch(skip))
    trainer.run(DATA, max_epochs=2)
    assert_matches(model, [DATA[:2], DATA[:3], DATA[3:]])


@pytest.mark.parametrize("source", [list, Stream])
def test_max_iters_applies_the_short_window(source):
    trainer, model = accumulating(3)
    trainer.run(source(DATA), max_iters=4)
    assert_matches(model, [DATA[:3], DATA[3:4]])


def test_epoch_length_ends_the_window():
    trainer, model = accumulating(3)
    trainer.run(DATA, max_epochs=2, epoch_length=2)
    assert_matches(model, [DATA[:2], DATA[2:4]])


def test_drop_last_discards_the_short_window_and_nothing_leaks():
    (trainer, model), skips = accumulating(3, drop_last=True), []
    trainer.on(StepEvents.UPDATE_SKIPPED)(lambda e: skips.append(e.state.step.skip_reason))
    trainer.run(DATA, max_epochs=2)
    assert_matches(model, [DATA[:3], DATA[:3]])
    assert skips == ["incomplete"] * 2


def test_terminate_leaves_the_window_open_for_the_run_to_go_on():
    trainer, model = accumulating(3)
    trainer.on(Events.ITERATION_COMPLETED(once=2))(lambda: trainer.terminate())
    trainer.run(DATA, max_epochs=2)
    assert_identical(model, mlp(dtype=DOUBLE))
    trainer.run(DATA)
    assert_matches(model, [DATA[:2] + DATA[:1], DATA[1:4], DATA[4:]])


def test_a_new_run_does_not_inherit_an_open_window():
    trainer, model = accumulating(3)
    with trainer.add_event_handler(Events.ITERATION_COMPLETED(once=2), lambda: trainer.terminate()):
        trainer.run(DATA)
    trainer.run(DATA)
    assert_matches(model, [DATA[:3], DATA[3:]])


def test_the_window_may_grow():
    trainer, model = accumulating(lambda engine: engine.state.epoch * 2)
    trainer.run(DATA, max_epochs=2)
    assert_matches(model, [DATA[:2], DATA[2:4], DATA[4:], DATA[:4], DATA[4:]])


def test_ignites_checkpoint_saves_a_half_finished_window(tmp_path):
    def build():
        model, accumulation = mlp(dtype=DOUBLE), GradientAccumulation(3)
        trainer = create_trainer(model, optimizer := sgd(model), F.cross_entropy)
        accumulation.attach(trainer)
        return {"trainer": trainer, "model": model, "optimizer": optimizer, "window": accumulation}

    first, second = build(), build()
    checkpoint = Checkpoint(first, str(tmp_path))
    first["trainer"].add_event_handler(Events.ITERATION_COMPLETED(once=2), checkpoint)
    first["trainer"].run(DATA)
    Checkpoint.load_objects(second, torch.load(checkpoint.last_checkpoint, weights_only=True))
    second["trainer"].run(DATA[2:], epoch_length=5)
    assert_identical(second["model"], first["model"])


def test_a_loss_that_passes_through_another_network_leaves_its_window_alone():
    first, second = mlp(4, 4, DOUBLE), mlp(dtype=DOUBLE)
    steppers = Stepper(first, sgd(first, lr=0), "first"), Stepper(second, sgd(second), "second")

    def step(engine, batch):
        with steppers[1].forward():
            loss = F.cross_entropy(second(batch[0]), batch[1])
        steppers[1].backward(loss, len(batch[1]))
        with steppers[0].forward():
            loss = second(first(batch[0])).sum()
        steppers[0].backward(loss)

    trainer = Engine(step)
    for handler in (*steppers, GradientAccumulation(3, only="second")):
        handler.attach(trainer)
    trainer.run(DATA)
    assert_matches(second, [DATA[:3], DATA[3:]])
    assert gradients_of(first.named_parameters())


def test_bad_set_ups_are_refused():
    with pytest.raises(ValueError, match="batches=1 or more"):
        GradientAccumulation(0)
    with pytest.raises(TypeError, match="whole number"):
        GradientAccumulation(2.5)
    with pytest.raises(ValueError, match="batches=1 or more"):
        accumulating(lambda engine: 0)[0].run(DATA)
    trainer, _ = accumulating(2)
    with pytest.raises(ValueError, match=r"already decides the window.*only="):
        GradientAccumulation(3, only="model").attach(trainer)
    trainer = create_trainer(model := mlp(), sgd(model), F.cross_entropy)
    GradientAccumulation(2, only="critic").attach(trainer)
    with pytest.raises(ValueError, match=r"only='critic'.*'model'"):
        trainer.run(DATA)


@pytest.mark.parametrize("accumulated", [False, True])
def test_a_lone_batch_with_nothing_to_count_gives_no_nan(accumulated):
    model = mlp(dtype=DOUBLE)
    trainer = create_trainer(
        model, sgd(model), masked_mean, batch_weight=lambda x, y: (y >= 0).sum()
    )
    if accumulated:
        GradientAccumulation(1).attach(trainer)
    data = list(tokens((0, 3)))
    trainer.run(data)
    assert_matches(model, [data[1:]], masked_mean)
