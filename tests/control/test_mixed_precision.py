import copy
import pickle

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events
from torch import nn

from ignite_tb_ext import (
    GradientAccumulation,
    MixedPrecision,
    Regularizer,
    SkipNonFinite,
    StepEvents,
    WeightDecay,
    create_evaluator,
    create_trainer,
)
from tests.support import (
    assert_identical,
    batches,
    gradients_of,
    joined,
    mlp,
    plain_loop,
    relative_error,
    sgd,
)


def trainer_with(model, optimizer, *handlers, loss_fn=F.cross_entropy, device=None):
    trainer = create_trainer(model, optimizer, loss_fn, device)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


def scales_of(precision, trainer):
    scales = []
    trainer.on(Events.ITERATION_COMPLETED)(lambda: scales.append(precision.scale))
    return scales


def with_nan(data, *positions):
    return [(x * torch.nan if i in positions else x, y) for i, (x, y) in enumerate(data)]


@pytest.mark.parametrize("window", [1, 4])
def test_follows_grad_scaler_scale_for_scale_and_weight_for_weight(window, device):
    data = batches([8] * 24 * window, device=device)
    ours, theirs = mlp().to(device), mlp().to(device)
    precision = MixedPrecision(init_scale=2**21, growth_interval=2)
    trainer = trainer_with(
        ours, torch.optim.Adam(ours.parameters()), precision, GradientAccumulation(window)
    )
    scales = scales_of(precision, trainer)
    trainer.run(data)

    optimizer, expected = torch.optim.Adam(theirs.parameters()), []
    scaler = torch.amp.GradScaler(device, init_scale=2**21, growth_interval=2)
    for iteration, (x, y) in enumerate(data, 1):
        with torch.autocast(device, torch.float16):
            loss = F.cross_entropy(theirs(x), y)
        scaler.scale(loss / window).backward()
        if iteration % window == 0:
            scaler.step(optimizer)
            scaler.update()
            optimizer.zero_grad()
        expected.append(scaler.get_scale())

    assert scales == expected
    assert {b / a for a, b in zip(scales[:-1], scales[1:], strict=True)} == {0.5, 1, 2}  # noqa: RUF007
    assert_identical(ours, theirs)


def test_the_scale_stops_at_its_ceiling():
    model, precision = mlp(), MixedPrecision(init_scale=4, growth_interval=1, max_scale=16)
    scales = scales_of(precision, trainer := trainer_with(model, sgd(model), precision))
    trainer.run(batches())
    assert scales == [8, 16, 16, 16]


def test_a_scale_that_has_fallen_to_its_floor_raises_and_names_bf16():
    model, precision = mlp(), MixedPrecision(init_scale=8)
    scales = scales_of(precision, trainer := trainer_with(model, sgd(model), precision))
    with pytest.raises(RuntimeError, match=r"iteration 5.*floor of 1.*bf16"):
        trainer.run(with_nan(batches([8] * 6), *range(1, 6)))
    assert scales == [8, 4, 2, 1]


def test_with_skip_non_finite_its_patience_decides():
    model, handlers = mlp(), (MixedPrecision(init_scale=2), SkipNonFinite(patience=5))
    with pytest.raises(RuntimeError, match=r"5 times in a row.*bf16"):
        trainer_with(model, sgd(model), *handlers).run(with_nan(batches([8] * 6), *range(6)))


def test_a_short_run_that_has_skipped_every_update_does_not_complete():
    trainer = trainer_with(model := mlp(), sgd(model), MixedPrecision())
    with pytest.raises(RuntimeError, match=r"has made none.*bf16"):
        trainer.run([(1e6 * x, y) for x, y in batches()])


class Remembering(nn.Module):
    """Buffers of the user's own: one is changed in place, one is replaced, and one holds -inf."""

    def __init__(self):
        super().__init__()
        for name, value in {"total": 0.0, "latest": 0.0, "mask": -torch.inf}.items():
            self.register_buffer(name, torch.tensor(value))

    def forward(self, x):
        self.total += x.detach().sum()
        self.latest = x.detach().float().mean()
        return x


@pytest.mark.parametrize("window", [1, 2])
@pytest.mark.parametrize("guards", [[], [SkipNonFinite]], ids=["alone", "with SkipNonFinite"])
def test_a_skipped_update_leaves_the_buffers_as_they_were(guards, window, device):
    def train(data):
        model = nn.Sequential(*mlp(), Remembering(), nn.BatchNorm1d(3)).to(device)
        handlers = GradientAccumulation(window), MixedPrecision(loss_scale=4)
        trainer_with(model, sgd(model), *handlers, *(guard() for guard in guards)).run(data)
        return model

    data = batches([8] * 6, device=device)
    data[3][0][0, 0] = torch.nan
    assert_identical(train(data), train(data[: 4 - window] + data[4:]))


def test_a_static_scale_stays_and_still_skips():
    model, precision = mlp(), MixedPrecision(loss_scale=128, growth_interval=1)
    scales = scales_of(precision, trainer := trainer_with(model, sgd(model), precision))
    trainer.run(with_nan(batches(), 1))
    assert scales == [128] * 4
    assert all(parameter.isfinite().all() for parameter in model.parameters())


def test_a_static_scale_that_is_too_high_raises():
    trainer = trainer_with(model := mlp(), sgd(model), MixedPrecision(loss_scale=2**30))
    with pytest.raises(RuntimeError, match=r"iteration 10.*not 'dynamic'"):
        trainer.run(batches([8] * 12))


def test_bf16_is_plain_autocast(device):
    ours, theirs, data = mlp().to(device), mlp().to(device), batches(device=device)
    precision = MixedPrecision(torch.bfloat16)
    trainer_with(ours, sgd(ours), precision).run(data)
    in_bf16 = torch.autocast(device, torch.bfloat16)
    optimizer = sgd(theirs)
    for x, y in data:
        optimizer.zero_grad()
        with in_bf16:
            loss = F.cross_entropy(theirs(x), y)
        loss.backward()
        optimizer.step()
    assert_identical(ours, theirs)
    assert precision.scale == 1


@pytest.mark.parametrize("masters", [False, True])
@pytest.mark.parametrize("bad", [3, 4, 5])
def test_an_overflow_in_any_batch_drops_the_whole_window(bad, masters, device):
    model = mlp().to(device)
    optimizer, seen = torch.optim.Adam(model.parameters()), []
    precision = MixedPrecision(init_scale=1024, master_weights=masters)
    handlers = precision, GradientAccumulation(3), WeightDecay(0.5)
    trainer = trainer_with(model, optimizer, *handlers, device=device)
    for event in (StepEvents.BACKWARD_COMPLETED, StepEvents.UPDATE_SKIPPED):
        trainer.add_event_handler(event, seen.append, event)
    states = []
    trainer.on(Events.ITERATION_COMPLETED(every=3))(
        lambda: states.append(copy.deepcopy((model.state_dict(), optimizer.state_dict())))
    )
    scales = scales_of(precision, trainer)
    trainer.run(with_nan(batches([8] * 6), bad))

    assert seen == [StepEvents.BACKWARD_COMPLETED, StepEvents.UPDATE_SKIPPED]
    assert scales == [1024] * 5 + [512]
    assert_identical(*states)


@pytest.mark.parametrize("options", [{}, {"master_weights": True}], ids=str)
def test_very_unequal_batches_neither_overflow_nor_lose_the_big_batchs_gradient(options):
    data, model = batches((1, 2000, 3)), mlp()
    handlers = MixedPrecision(init_scale=2**14, **options), GradientAccumulation(3)
    step = trainer_with(model, sgd(model), *handlers).run(data).step
    _, (expected,) = plain_loop(m := mlp(), sgd(m), F.cross_entropy, [joined(data)])
    assert step.skip_reason is None
    assert relative_error(gradients_of(step.parameters.items()), expected) < 1e-2


def test_the_scale_is_saved():
    model, precision = mlp(), MixedPrecision(init_scale=4, growth_interval=3)
    trainer_with(model, sgd(model), precision).run(batches())
    resumed = MixedPrecision(growth_interval=3)
    resumed.load_state_dict(precision.state_dict())
    scales = scales_of(resumed, trainer := trainer_with(model, sgd(model), resumed))
    trainer.run(batches((8, 8)))
    assert scales == [8, 16]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"dtype": torch.float32}, "bfloat16"),
        ({"loss_scale": "auto"}, "'dynamic'"),
        ({"loss_scale": 0}, "positive"),
        ({"growth_interval": 0}, "growth_interval=1"),
        ({"flat_master": True}, "master_weights=True"),
        ({"dtype": torch.bfloat16, "loss_scale": 8}, "no scale"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        MixedPrecision(**options)


def normalised():
    torch.manual_seed(0)
    layers = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 8), nn.LayerNorm(8), nn.Linear(8, 3)
    return nn.Sequential(*layers)


@pytest.mark.parametrize("flat", [False, True])
class TestMasterWeights:
    def precision(self, flat):
        return MixedPrecision(init_scale=256, master_weights=True, flat_master=flat)

    def test_the_model_is_half_but_for_normalisation_and_the_optimizer_fp32(self, flat, device):
        model, seen = normalised().to(device), set()
        optimizer = sgd(model)
        trainer = trainer_with(model, optimizer, self.precision(flat), device=device)
        model[0].register_forward_hook(lambda _, args, out: seen.add((args[0].dtype, out.dtype)))
        trainer.run(batches())

        half, full = torch.float16, torch.float32
        assert [layer.weight.dtype for layer in model] == [half, full, half, full, half]
        assert seen == {(half, half)}
        held = optimizer.param_groups[0]["params"]
        assert {(p.dtype, p.grad.dtype) for p in held} == {(full, full)}
        assert len(held) == (5 if flat else 10)

    def test_training_stays_close_to_fp32(self, flat, device):
        ours, theirs, data = normalised().to(device), normalised(), batches([16] * 6)
        precision = self.precision(flat)
        trainer = trainer_with(ours, sgd(ours), precision, WeightDecay(0.0), device=device)
        trainer.run(data)
        precision.detach(trainer)
        plain_loop(theirs, sgd(theirs), F.cross_entropy, data)
        assert relative_error(ours.cpu().state_dict(), theirs.state_dict()) < 1e-3

    def test_updates_too_small_for_fp16_add_up(self, flat):
        model = nn.Linear(1, 1, bias=False)
        nn.init.ones_(model.weight)
        optimizer = torch.optim.SGD(model.parameters(), lr=1e-4)
        trainer = trainer_with(
            model, optimizer, self.precision(flat), loss_fn=lambda p, y: p.mean()
        )
        step = trainer.run([(torch.ones(1, 1), torch.ones(1))] * 50).step
        assert torch.tensor(1 - 1e-4).half() == 1
        assert step.parameters["weight"].item() == pytest.approx(0.995, abs=1e-5)
        assert model.weight.item() == torch.tensor(0.995).half()

    def test_batches_accumulate_in_fp32(self, flat):
        model = nn.Linear(1, 1, bias=False)
        handlers = self.precision(flat), GradientAccumulation(2)
        trainer = trainer_with(model, sgd(model), *handlers, loss_fn=lambda p, y: p.mean())
        data = [(torch.full((1, 1), value), torch.ones(1)) for value in (2.0, 2.0**-13)]
        assert trainer.run(data).step.parameters["weight"].grad.item() == 1 + 2.0**-14

    def test_evaluators_keep_working_on_fp32_batches(self, flat, device):
        model, data = normalised().to(device), batches(device=device)
        expected = create_evaluator(model).run(data).output[0]
        trainer_with(model, sgd(model), self.precision(flat))
        prediction = create_evaluator(pickle.loads(pickle.dumps(model))).run(data).output[0]
        torch.testing.assert_close(prediction, expected, atol=5e-3, rtol=0)

    def test_detach_gives_back_the_masters_and_a_working_optimizer(self, flat):
        model, precision = mlp(), self.precision(flat)
        optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
        plain_loop(model, optimizer, F.cross_entropy, batches())  # state from before
        trainer = trainer_with(model, optimizer, precision)
        masters = {n: p.detach().clone() for n, p in trainer.run(batches()).step.parameters.items()}
        precision.detach(trainer)
        assert_identical(model, masters)

        trainer.run(batches())
        reference = mlp()
        theirs = torch.optim.Adam(reference.parameters(), lr=0.01)
        plain_loop(reference, theirs, F.cross_entropy, batches() * 3)
        assert [int(optimizer.state[p]["step"]) for p in model.parameters()] == [12] * 4
        assert relative_error(model.state_dict(), reference.state_dict()) < 1e-3

    def test_attach_and_detach_lose_no_bit_of_frozen_weights_or_buffers(self, flat):
        model = mlp()
        model.register_buffer("table", torch.randn(5))
        expected, precision = copy.deepcopy(model), self.precision(flat)
        model[2].bias.requires_grad_(False)
        trainer = trainer_with(model, sgd(model[2]), precision)
        precision.detach(trainer)
        assert_identical(model, expected)

    def test_weights_loaded_after_attaching_are_not_overwritten(self, flat):
        model, other = mlp(), mlp(seed=7)
        trainer = trainer_with(model, sgd(model, lr=0), self.precision(flat))
        model.load_state_dict(other.state_dict())
        trainer.run(batches())
        assert_identical(model, other.half())

    def test_a_group_added_later_gets_masters_too(self, flat):
        model = mlp()
        optimizer = sgd(model[2])
        trainer = trainer_with(model, optimizer, self.precision(flat))
        trainer.run(batches())
        optimizer.add_param_group({"params": model[0].parameters()})
        before = model[0].weight.clone()
        step = trainer.run(batches()).step
        assert [p.dtype for p in step.parameters.values()] == [torch.float32] * 4
        assert not torch.equal(model[0].weight, before)

    def test_a_penalty_on_the_masters_reaches_them_but_not_frozen_ones(self, flat):
        model = mlp()
        penalty = Regularizer(lambda step: sum(p.sum() for p in step.parameters.values()))
        handlers = self.precision(flat), penalty
        optimizer = torch.optim.SGD(model.parameters(), lr=0.5, weight_decay=0.5)
        trainer = trainer_with(model, optimizer, *handlers, loss_fn=lambda p, y: 0 * p.sum())
        model[2].requires_grad_(False)
        masters = trainer.run(batches((8,))).step.parameters
        torch.testing.assert_close(masters["0.bias"], 0.75 * mlp()[0].bias - 0.5)
        assert_identical(masters["2.bias"], mlp()[2].bias)

    def test_evaluation_works_where_the_model_makes_fp32_on_the_way(self, flat):
        class Attending(nn.Linear):
            def forward(self, x):
                hidden = super().forward(x)
                return (hidden @ hidden.T).float().softmax(1) @ hidden

        model, data = Attending(4, 3), batches()
        expected = model(data[-1][0])
        trainer_with(model, sgd(model), self.precision(flat))
        prediction = create_evaluator(model).run(data).output[0]
        torch.testing.assert_close(prediction, expected, atol=5e-3, rtol=0)
        assert not torch.is_autocast_enabled("cpu")

    def test_a_second_trainer_cannot_take_the_masters_for_the_weights(self, flat):
        optimizer = sgd(model := mlp())
        trainer_with(model, optimizer, self.precision(flat))
        with pytest.raises(RuntimeError, match="Detach"):
            trainer_with(model, optimizer).run(batches())

    def test_saved_state_continues_bit_for_bit(self, flat):
        def build():
            model, precision = normalised(), self.precision(flat)
            optimizer = torch.optim.Adam(model.parameters())
            return trainer_with(model, optimizer, precision), model, optimizer, precision

        (first, *saved), (second, *loaded) = build(), build()
        first.run(batches())
        for source, target in zip(saved, loaded, strict=True):
            target.load_state_dict(copy.deepcopy(source.state_dict()))
        first.run(batches())
        second.run(batches())
        assert_identical(loaded, saved)

    def test_decay_reaches_the_masters_and_spares_biases(self, flat):
        model = mlp()
        handlers = self.precision(flat), WeightDecay(1e-3, biases=False)
        trainer = trainer_with(model, sgd(model), *handlers, loss_fn=lambda p, y: 0 * p.sum())
        masters = trainer.run(batches((8,))).step.parameters
        assert_identical(masters["0.weight"], mlp()[0].weight * (1 - 0.1 * 1e-3))
        assert_identical(masters["0.bias"], mlp()[0].bias)


def test_master_weights_on_a_recurrent_model_with_tied_and_sparse_weights():
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.embedding, self.lstm = nn.Embedding(3, 4, sparse=True), nn.LSTM(4, 4)
            self.first, self.second = nn.Linear(4, 4), nn.Linear(4, 4)
            self.second.weight = self.first.weight

        def forward(self, ids):
            state = torch.zeros(1, 4), torch.zeros(1, 4)
            return self.second(self.first(self.lstm(self.embedding(ids), state)[0]))

    ours = Model()
    theirs, data = copy.deepcopy(ours), [(y, y) for _, y in batches()]
    precision = MixedPrecision(init_scale=256, master_weights=True)
    trainer = trainer_with(ours, sgd(ours), precision, GradientAccumulation(1))
    trainer.run(data)
    precision.detach(trainer)
    plain_loop(theirs, sgd(theirs), F.cross_entropy, data)
    assert relative_error(ours.state_dict(), theirs.state_dict()) < 1e-3


@pytest.mark.parametrize("masters", [False, True])
def test_a_second_trainer_is_refused_until_the_masters_are_given_back(masters):
    model = mlp()
    first = create_trainer(model, sgd(model), F.cross_entropy)
    (precision := MixedPrecision(master_weights=True, init_scale=64)).attach(first)
    first.run(batches())

    def second_stage():
        second = create_trainer(model, torch.optim.Adam(model.parameters()), F.cross_entropy)
        MixedPrecision(master_weights=masters, init_scale=64).attach(second)
        return second.run(batches())

    with pytest.raises(ValueError, match=r"another trainer's master weights.*detach"):
        second_stage()
    precision.detach(first)
    assert second_stage().output.isfinite()
