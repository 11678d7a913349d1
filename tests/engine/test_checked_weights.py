"""The experiment that checks a weight: what it mends, what it refuses, and that it does no harm."""

import warnings
from collections import Counter

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from tensorboardX import SummaryWriter
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.nn.functional import all_gather
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import ignite_tb_ext as tb
from tests.engine import drawn_losses
from tests.engine.test_found_weights import (
    LOSSES,
    WithLoss,
    accumulated,
    big_batch,
    each,
    padded,
    tagger,
    tokens,
)
from tests.processes import on_ranks
from tests.support import assert_identical, gradients_of, joined, relative_error, sgd, values

pytestmark = pytest.mark.filterwarnings("error:.*cannot be combined")

TWO_TERMS, FOLDED = LOSSES["tokens and sequences"], LOSSES["a folded mask"]


def contrastive(p, y):
    return F.cross_entropy(p[:, 0] @ p[:, 1].T, torch.arange(len(p)))


def hand_written(model, loss_of, optimizer=None, **options):
    stepper = tb.Stepper(model, optimizer or torch.optim.SGD(model.parameters(), 0))

    def step(engine, batch):
        with stepper.forward():
            loss = loss_of(*batch)
        return stepper.backward(loss, **options)

    stepper.attach(trainer := Engine(step))
    return trainer


def trainer_with(home, loss_fn, lr=0.0):
    """The trainer and the tagger, with the loss in a `loss_fn`, the model or the step function."""
    model = WithLoss(loss_fn)
    optimizer = torch.optim.SGD(model.parameters(), lr)
    if home == "loss_fn":
        return tb.create_trainer(model.body, optimizer, loss_fn), model.body
    if home == "model":
        return tb.create_trainer(model, optimizer), model.body
    return hand_written(model, lambda x, y: model(x, y)["loss"], optimizer), model.body


def run(trainer, data, *handlers, **options):
    for handler in handlers:
        handler.attach(trainer)
    return trainer.run(data, **options)


HOMES = ["loss_fn", "model", "step"]


@pytest.mark.parametrize("way", drawn_losses.WAYS)
@pytest.mark.slow
def test_drawn_losses_are_right_or_refused(way):
    outcomes = Counter(drawn_losses.outcome_of(seed, way) for seed in range(5000, 5040))
    assert not outcomes["wrong"]
    assert outcomes["exact"] >= 30


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("loss_fn", [FOLDED, TWO_TERMS], ids=["folded", "two terms"])
@pytest.mark.parametrize("size", [1, 3])
def test_the_batch_that_shows_the_weight_may_be_the_windows_last(size, loss_fn, home, sink):
    *full, last = padded([size] * 4)
    data = [*((x, y.clamp(min=0)) for x, y in full), last]
    trainer, model = trainer_with(home, loss_fn)
    run(trainer, data, tb.GradientAccumulation(4), tb.LossLogger(sink, every=4))
    loss, expected = big_batch(loss_fn, data)
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-12
    assert values(sink.scalars["train/update_loss"]) == pytest.approx([loss], rel=1e-2)


CLAMPED = {
    "tensor": lambda p, y: each(p, y).sum() / (y != -100).sum().clamp(min=1),
    "number": lambda p, y: each(p, y).sum() / max(int((y != -100).sum()), 1),
    "reciprocal": lambda p, y: each(p, y).sum() * (1 / (int((y != -100).sum()) or 1)),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("clamped", CLAMPED)
@pytest.mark.parametrize("size", [2, 4, 8])
@pytest.mark.matrix
def test_a_divisor_clamped_to_one_counts_nothing_in_an_empty_batch(size, clamped, home):
    data = padded([size] * 4)
    for number, (_, y) in enumerate(data):  # few samples have a label, and none in two batches
        y[:, 0] = 1
        y[:, 1:] = y[[2, 0, 1, 0][number] :] = -100
    trainer, model = trainer_with(home, CLAMPED[clamped])
    run(trainer, data, tb.GradientAccumulation(4))
    expected = big_batch(CLAMPED[clamped], data)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-12


GUARDED = {
    "clamped": lambda e, m: (e * m).sum() / m.sum().clamp(min=1),
    "or 1": lambda e, m: (e * m).sum() / (m.sum().item() or 1),
    "a factor": lambda e, m: (e * m).sum() * (1 / (m.sum().item() or 1)),
    "over the samples": lambda e, m: (e * m).sum() / len(e),
}


@pytest.mark.parametrize("home", HOMES)
@pytest.mark.parametrize("mean", GUARDED.values(), ids=GUARDED)
def test_an_empty_batch_after_the_check_counts_as_in_one_big_batch(mean, home):
    def loss_fn(p, y):
        return mean(each(p, y), (y >= 0).double())

    *later, (x, y) = padded((4, 3, 1), seed=2)
    later.append((x, torch.full_like(y, -100)))
    trainer, model = trainer_with(home, loss_fn)
    run(trainer, [*padded((4, 3, 5)), *later], tb.GradientAccumulation(3))
    expected = big_batch(loss_fn, later)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-6


@pytest.mark.parametrize(
    ("seed", "way", "outcome"),
    [
        pytest.param(848, "GradientAccumulation", "refused", id="a count fits two by chance"),
        pytest.param(1021, "GradientAccumulation", "refused", id="only the third differs"),
        pytest.param(1549, "GradientAccumulation", "exact", id="parts are in proportion by chance"),
        pytest.param(181, "Microbatches", "exact", id="the empty one is left over"),
        pytest.param(1379, "Microbatches", "refused", id="the first six hide a comparison"),
        pytest.param(1966, "Microbatches", "exact", id="the first six have no padding"),
    ],
)
def test_samples_that_the_first_experiments_left_out_are_tried(seed, way, outcome):
    assert drawn_losses.outcome_of(seed, way) == outcome


def test_a_validation_loss_that_is_nearly_a_sum_is_not_taken_for_a_mean():
    assert drawn_losses.outcome_of(1662, "WeightedMean") == "within 1%"


def test_a_chunk_that_was_all_padding_in_the_check_keeps_its_own_divisor():
    assert drawn_losses.outcome_of(42, "GradientAccumulation") == "exact"


@pytest.mark.parametrize("home", HOMES)
def test_a_loss_that_compares_samples_is_refused_before_the_first_update(home):
    trainer, model = trainer_with(home, contrastive, lr=1)
    with pytest.raises(ValueError, match=r"compares samples.*Microbatches.*batch_weight="):
        run(trainer, padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert_identical(model, tagger())


def test_the_users_weight_is_not_checked():
    calls = []

    def loss_fn(p, y):
        return contrastive(p, y)

    model = tagger()
    model.register_forward_hook(lambda *_: calls.append(1))
    assert accumulated(loss_fn, padded((4, 3)), model, batch_weight=lambda x, y: 1)[1] == [1, 1]
    trainer = hand_written(model, lambda x, y: loss_fn(model(x), y), weight=1)
    run(trainer, padded((4, 3)), tb.GradientAccumulation(2))
    assert len(calls) == 4


def test_with_a_loss_fn_the_model_does_not_run_again():
    model, calls = tagger(), []
    model.register_forward_hook(lambda *_: calls.append(1))
    accumulated(FOLDED, padded((4, 3, 5)), model)
    assert len(calls) == 3


def test_checks_get_ever_rarer():
    model, probed = tagger(), set()
    trainer = hand_written(model, lambda x, y: tokens(model(x), y))
    model[0].register_forward_hook(
        lambda layer, *_: None if layer.training else probed.add(trainer.state.iteration)
    )
    run(trainer, padded((4, 4)) * 100, tb.GradientAccumulation(2))
    assert {(iteration - 1) // 2 for iteration in probed} == {0, 8, 64}


def test_a_small_auxiliary_term_takes_no_second_backward_pass():
    def loss_fn(p, y):
        return tokens(p, y) + 1e-3 * p.square().mean()

    model, passes, data = tagger(), [], padded((4, 3, 5))
    model[0].weight.register_hook(lambda _: passes.append(1))
    assert relative_error(accumulated(loss_fn, data, model)[0], big_batch(loss_fn, data)[1]) < 1e-2
    assert len(passes) == 3


@pytest.mark.parametrize("then", ["mended", "warned of"])
def test_a_check_that_first_fails_in_mid_run(then):
    def loss_fn(p, y):
        late = p.square().mean() if then == "mended" else contrastive(p, y)
        return tokens(p, y) + (trainer.state.iteration > 10) * late

    trainer, model = trainer_with("loss_fn", loss_fn)
    data = padded((4, 3))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        run(trainer, data * 70, tb.GradientAccumulation(2))
    assert ["cannot be combined" in str(w.message) for w in caught] == [True] * (then != "mended")
    error = relative_error(gradients_of(model.named_parameters()), big_batch(loss_fn, data)[1])
    assert (error < 1e-12) == (then == "mended")


class Noisy(nn.Module):
    """An autoencoder that draws noise, drops units, has batch norm and counts its calls."""

    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.encoder = nn.Sequential(nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Dropout(0.3))
        self.decoder, self.calls = nn.Linear(8, 4), 0

    def forward(self, x, y):
        self.calls += 1
        code = F.dropout(self.encoder(x), 0.5, self.training)
        rebuilt = self.decoder(code + torch.randn_like(code))
        return (rebuilt - x).square().mean(1).sum() + code.square().sum() / 2


@pytest.mark.parametrize("home", ["model", "step"])
def test_a_random_model_is_judged_and_left_as_the_plain_loop_leaves_it(home):
    data = [(x, x) for x in torch.randn(6, 5, 4)]
    optimizer = sgd(plain := Noisy())
    for at, batch in enumerate(data):
        plain(*batch).backward()
        if at % 3 == 2:
            optimizer.step()
            optimizer.zero_grad()
    wanted, model, seen = torch.get_rng_state(), Noisy(), []

    def loss_of(x, y):
        seen.append(len(x))
        return model(x, y)

    optimizer = sgd(model)
    own = hand_written(model, loss_of, optimizer) if home == "step" else None
    run(own or tb.create_trainer(model, optimizer), data, tb.GradientAccumulation(3))
    assert_identical(model, plain)
    assert (model.calls, seen) == (6, [5] * 6 * (home == "step"))
    assert torch.get_rng_state().equal(wanted)


def test_the_experiment_takes_nothing_from_the_steps_iterator():
    model, extra = tagger(), iter(range(9))
    trainer = hand_written(model, lambda x, y: tokens(model(x), y) + 0 * next(extra))
    run(trainer, data := padded((4, 3, 5)), tb.GradientAccumulation(3))
    assert next(extra) == 3
    assert (
        relative_error(gradients_of(model.named_parameters()), big_batch(tokens, data)[1]) < 1e-12
    )


def test_a_mean_over_sequences_that_are_time_first_is_not_refused():
    def loss_fn(p, y):
        return (p - y).square().sum(0).sqrt().mean()

    torch.manual_seed(0)
    model = nn.GRU(4, 3).double()
    data = [(torch.randn(6, n, 4).double(), torch.randn(6, n, 3).double()) for n in (5, 2)]
    x, y = (torch.cat(parts, 1) for parts in zip(*data, strict=True))
    wanted = torch.autograd.grad(loss_fn(model(x)[0], y), model.weight_hh_l0)[0]
    torch.testing.assert_close(accumulated(loss_fn, data, model)[0]["weight_hh_l0"], wanted)


@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("home", ["loss_fn", "model"])
def test_half_precision_is_judged_by_its_own_rounding(home, dtype, masters, device):
    def loss_fn(p, y):
        return tokens(p.float(), y) + p[:, 0].float().square().mean()

    trainer, model = trainer_with(home, loss_fn)
    model.to(device, torch.float32)
    data = padded((4, 3, 5), torch.float32, device)
    precision = tb.MixedPrecision(dtype, init_scale=64, master_weights=masters)
    step = run(trainer, data, tb.GradientAccumulation(3), precision).step
    found = {name.removeprefix("body."): p.grad.cpu() for name, p in step.parameters.items()}
    assert relative_error(found, big_batch(loss_fn, data, tagger(torch.float32))[1]) < 0.02


@pytest.mark.parametrize("handler", ["accumulation", "micro-batches", "both, with the cache"])
def test_under_a_sum_a_regularizer_counts_as_for_one_big_batch(handler):
    def penalty(model, output):
        return model[0].weight.square().sum() + output.square().mean()

    loss_fn, data, model, plain = (
        nn.CrossEntropyLoss(reduction="sum"),
        padded((4, 3)),
        tagger(),
        tagger(),
    )
    data = [(x[:, 0], y[:, 0]) for x, y in data]
    handlers = {
        "accumulation": [tb.GradientAccumulation(2)],
        "micro-batches": [tb.Microbatches(2)],
        "both, with the cache": [
            tb.GradientAccumulation(2),
            tb.Microbatches(2, gradient_cache=True),
        ],
    }[handler]
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0), loss_fn)
    regularizer = tb.Regularizer(lambda step: penalty(model, step.output))
    run(trainer, [joined(data)] if handler == "micro-batches" else data, regularizer, *handlers)
    expected = big_batch(lambda p, y: loss_fn(p, y) + penalty(plain, p), data, plain)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-12


def test_a_run_resumes_inside_a_window_whose_terms_have_buffers(tmp_path):
    def trained(folder, stop_at=99):
        trainer, model = trainer_with("loss_fn", TWO_TERMS, lr=0.1)
        trainer.on(Events.ITERATION_COMPLETED(once=stop_at))(lambda: trainer.terminate(True))
        handlers = tb.GradientAccumulation(3), tb.AutoResume(tmp_path / folder)
        run(trainer, padded((4, 3, 5)), *handlers, max_epochs=3)
        return model

    trained("stopped", stop_at=5)
    assert_identical(trained("stopped"), trained("whole"))


class WithMetrics(WithLoss):
    def forward(self, x, labels):
        p = self.body(x)
        right = (p.argmax(-1) == labels).double()
        return {
            "tokens": tokens(p, labels),
            "size": p.square().mean(),
            "accuracy": right[labels >= 0].mean(),
            "first_right": right[:, 0].mean(),
        }


@pytest.mark.parametrize("splits", [False, True])
def test_terms_and_metrics_are_charted_as_for_one_big_batch(splits, sink):
    model, data = WithMetrics(None), padded((6, 5, 7), seed=3)
    wanted = {name: value.item() for name, value in model(*joined(data)).items()}
    handler = tb.Microbatches(5) if splits else tb.GradientAccumulation(3)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0))
    run(trainer, [joined(data)] if splits else data, handler, tb.LossLogger(sink, every=1))
    found = {name: values(sink.scalars[f"train/loss_terms/{name}"]) for name in wanted}
    assert found == {name: pytest.approx([value]) for name, value in wanted.items()}
    loss = pytest.approx(wanted["tokens"] + wanted["size"])
    assert values(sink.scalars["train/loss" if splits else "train/update_loss"]) == [loss]

    metrics = {"loss": tb.WeightedMean(), "accuracy": tb.WeightedMean("accuracy")}
    state = tb.create_evaluator(model, metrics, pass_targets=True).run(data)
    assert state.metrics == {"loss": loss, "accuracy": pytest.approx(wanted["accuracy"])}


@pytest.mark.parametrize("compiled", [False, True])
def test_a_loss_beside_an_accuracy_is_no_total_and_count(compiled):
    class Model(WithLoss):
        def forward(self, x, labels):
            return LOSSES["a mean and a metric"](self.body(x), labels)

    model, data = Model(None), padded((4, 3, 5))
    model = torch.compile(model, backend="eager") if compiled else model
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean()}, pass_targets=True)
    assert evaluator.run(data).metrics["loss"] == pytest.approx(big_batch(tokens, data)[0])


def test_a_validation_value_that_is_no_mean_is_averaged_by_samples():
    model, data = tagger(), padded((4, 3, 5))
    wanted = sum(contrastive(model(x), y).item() * len(y) for x, y in data) / 12
    evaluator = tb.create_evaluator(model, {"loss": tb.WeightedMean(contrastive)})
    assert evaluator.run(data).metrics["loss"] == pytest.approx(wanted)


def test_terms_are_told_apart_although_batches_of_one_cannot_be_joined():
    data = [
        (x[:, :n], y[:, :n].clamp(min=0))
        for (x, y), n in zip(padded((1, 1, 1)), (6, 2, 4), strict=True)
    ]
    whole = [
        (F.pad(x, (0, 0, 0, 6 - len(x[0]))), F.pad(y, (0, 6 - len(y[0])), value=-100))
        for x, y in data
    ]
    loss, expected = big_batch(TWO_TERMS, whole)
    assert relative_error(accumulated(TWO_TERMS, data)[0], expected) < 1e-12
    evaluator = tb.create_evaluator(tagger(), {"loss": tb.WeightedMean(TWO_TERMS)})
    assert evaluator.run(data).metrics["loss"] == pytest.approx(loss)


@pytest.mark.parametrize("home", HOMES)
def test_counts_that_first_differ_after_a_check_bring_the_next_one_forward(home):
    data, (trainer, model) = padded((4, 3)), trainer_with(home, TWO_TERMS)
    run(trainer, [(x, y.clamp(min=0)) for x, y in data] + data * 2, tb.GradientAccumulation(2))
    expected = big_batch(TWO_TERMS, data)[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-12


def test_a_term_that_only_some_batches_have():
    def loss_fn(p, y):
        loss, has = F.cross_entropy(p[:, 0], y[:, 0]), y[:, 5] >= 0
        return loss + F.cross_entropy(p[has, 5], y[has, 5]) if has.any() else loss

    (x, y), (trainer, model) = padded((12,))[0], trainer_with("model", loss_fn)
    y[:, 5] = torch.tensor([-100] * 4 + [1, -100, 2, 3, -100, -100, -100, 0])
    run(trainer, [(x, y)], tb.Microbatches(3))
    expected = big_batch(loss_fn, [(x, y)])[1]
    assert relative_error(gradients_of(model.named_parameters()), expected) < 1e-12


def test_a_loss_of_the_hardest_samples_is_seen_to_compare_them():
    def loss_fn(p, y):
        return each(p, y).sum(1).topk(min(16, len(y))).values.mean()

    data, (trainer, model) = padded((48,)), trainer_with("loss_fn", loss_fn)
    run(trainer, data, tb.Microbatches(8))
    assert (
        relative_error(gradients_of(model.named_parameters()), big_batch(loss_fn, data)[1]) < 1e-12
    )


@pytest.mark.parametrize("size", [1, 2])
def test_a_clamped_divisor_and_a_sample_without_positives_make_no_sum(size):
    def loss_fn(p, y):
        return p.square().sum() / max(1, int((p[..., 0] * 0 + y > 0).sum()))

    data, (trainer, model) = padded([size] * 6), trainer_with("model", loss_fn)
    data[-1][1][0] = 0
    run(trainer, data, tb.GradientAccumulation(6))
    assert relative_error(gradients_of(model.named_parameters()), big_batch(loss_fn, data)[1]) < 0.1


def test_frozen_layers_before_a_reentrant_checkpoint():
    model, data = tagger(), padded((4, 3, 5))
    model[0].requires_grad_(False)

    def loss_of(x, y):
        hidden = model[:2](x).requires_grad_()
        return tokens(checkpoint(model[2], hidden, use_reentrant=True), y)

    run(hand_written(model, loss_of), data, tb.GradientAccumulation(3))
    torch.testing.assert_close(model[2].weight.grad, big_batch(tokens, data)[1]["2.weight"])


def test_a_step_that_mixes_its_inputs_and_logs_is_neither_refused_nor_logged_twice(sink, tmp_path):
    model, data, writer = tagger(), padded((4, 3, 5)), SummaryWriter(tmp_path)

    def loss_of(x, y):
        state = trainer.state
        state.metrics["steps"] = state.metrics.get("steps", 0) + 1
        writer.add_scalar("size", len(x), state.iteration)
        sink.scalar("size", len(x), state.iteration)
        return tokens(model(x.lerp(x.flip(0), 0.3)), y)

    trainer = hand_written(model, loss_of)
    assert run(trainer, data, tb.GradientAccumulation(3)).metrics == {"steps": 3}
    writer.close()
    written = EventAccumulator(str(tmp_path)).Reload().Scalars("size")
    assert [event.value for event in written] == values(sink.scalars["size"]) == [4, 3, 5]


def wrapped(kind, model):
    if kind == "fsdp":
        return fully_shard(model, mesh=init_device_mesh("cpu", (2,)))
    return DistributedDataParallel(model, find_unused_parameters=kind == "unused")


def on_two_ranks(rank, folder):
    data = padded((4, 3, 5, 2))
    data[0][1].clamp_(min=0)  # this rank's first batch shows nothing
    kinds = ["ddp", "unused", *["fsdp"] * (torch.__version__ >= "2.8")]
    for loss_fn in (TWO_TERMS, FOLDED, lambda p, y: each(p, y).sum()):
        for kind in kinds:
            for window, splits, is_own in [(1, 0, 0), (1, 0, 1), (2, 0, 0), (2, 0, 1), (1, 1, 0)]:
                model = wrapped(kind, WithLoss(loss_fn) if is_own else tagger())
                optimizer = torch.optim.SGD(model.parameters(), 0)
                trainer = tb.create_trainer(model, optimizer, None if is_own else loss_fn)
                handler = tb.Microbatches(2) if splits else tb.GradientAccumulation(window)
                step = run(trainer, data[rank::2][:window], handler).step
                found = {
                    name.removeprefix("body."): p.grad.full_tensor() if kind == "fsdp" else p.grad
                    for name, p in step.parameters.items()
                }
                error = relative_error(found, big_batch(loss_fn, data[: 2 * window])[1])
                assert error < 1e-12, (kind, window, splits, is_own, error)

    metrics = {"terms": tb.WeightedMean(TWO_TERMS), "folded": tb.WeightedMean(FOLDED)}
    found = tb.create_evaluator(tagger(), metrics).run(data[rank : rank + 1]).metrics
    wanted = [big_batch(loss_fn, data[:2])[0] for loss_fn in (TWO_TERMS, FOLDED)]
    assert list(found.values()) == pytest.approx(wanted)

    def gathering(p, y):
        return contrastive(torch.cat(all_gather(p)), y)

    for loss_fn, sizes in ((contrastive, (4, 3)), (gathering, (4, 4))):
        own, plain = padded(sizes)[rank], DistributedDataParallel(tagger())
        loss_fn(plain(own[0]), own[1]).backward()
        trainer = tb.create_trainer(model := wrapped("ddp", tagger()), sgd(model, lr=0), loss_fn)
        trainer.run([own])
        found, wanted = (gradients_of(net.named_parameters()) for net in (model, plain))
        assert relative_error(found, wanted) < 1e-12


@pytest.mark.slow
def test_ranks_agree_and_where_no_weight_is_right_take_their_mean(tmp_path):
    assert on_ranks(on_two_ranks, tmp_path) == [0, 0]
