from functools import partial

import pytest
import scipy.stats
import torch
import torch.nn.functional as F
from ignite.engine import Engine
from torch import nn

import ignite_tb_ext as tb
from tests.support import CountOperations, assert_identical, batches, gradients_of, mlp

CLASS_WEIGHTS = torch.tensor([0.2, 1.0, 3.0])


def draw(size, alpha=0.4):
    alpha = torch.tensor(alpha, dtype=torch.float64)
    share = torch.distributions.Beta(alpha, alpha).sample((size,))
    return torch.maximum(share, 1 - share).float(), torch.randperm(size)


def by_hand(model, loss_fn, data, count=lambda y: 1, summed=False):
    """The gradient of one window of mixup, sample by sample."""
    total = counted = 0
    for x, y in data:
        shares, order = draw(len(x))
        for i, (share, j) in enumerate(zip(shares, order, strict=True)):
            prediction = model((share * x[i] + (1 - share) * x[j])[None])
            for part, target in ((share, y[i][None]), (1 - share, y[j][None])):
                if count(target):
                    total = total + part * count(target) * loss_fn(prediction, target)
                    counted = counted + part * count(target)
    (total if summed else total / counted).backward()
    return gradients_of(model.named_parameters())


def trained(model, loss_fn, data, *handlers):
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=0), loss_fn)
    for handler in (*handlers, tb.GradientAccumulation(len(data))):
        handler.attach(trainer)
    seen = {}

    @trainer.on(tb.StepEvents.BACKWARD_COMPLETED)
    def note(engine):
        seen.update(gradients_of(engine.state.step.parameters.items()))

    trainer.run(data)
    return seen


def retargeted(function):
    return [(x, function(x, y)) for x, y in batches((8, 3, 5))]


class Focal(nn.Module):
    def forward(self, prediction, target):
        return F.cross_entropy(prediction, target, reduction="none").square().mean()


def indices(x, y):
    return y


def soft(x, y):
    return x[:, :3].softmax(1)


def weighed(y):
    return CLASS_WEIGHTS[y].sum()


CASES = {
    "indices": (nn.CrossEntropyLoss(), indices, {}),
    "smoothing": (nn.CrossEntropyLoss(label_smoothing=0.2), indices, {}),
    "class weights": (nn.CrossEntropyLoss(CLASS_WEIGHTS), indices, {"count": weighed}),
    "weights and smoothing": (
        partial(F.cross_entropy, weight=CLASS_WEIGHTS, label_smoothing=0.1),
        indices,
        {"count": weighed},
    ),
    "ignored": (nn.CrossEntropyLoss(ignore_index=1), indices, {"count": lambda y: int(y != 1)}),
    "sum": (nn.CrossEntropyLoss(reduction="sum"), indices, {"summed": True}),
    "soft": (nn.CrossEntropyLoss(), soft, {}),
    "batchmean": (nn.KLDivLoss(reduction="batchmean"), soft, {}),
    "multi-label": (nn.BCEWithLogitsLoss(), lambda x, y: (x[:, :3] > 0).float(), {}),
    "regression": (F.l1_loss, soft, {}),
    "function": (lambda p, y: F.cross_entropy(p, y), indices, {}),
    "module": (Focal(), indices, {}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("case", CASES)
def test_gradient_of_a_window_is_that_of_a_hand_written_loop(case):
    loss_fn, target, options = CASES[case]
    data = retargeted(target)
    expected = by_hand(mlp(), loss_fn, data, **options)
    torch.testing.assert_close(trained(mlp(), loss_fn, data, tb.Mixup()), expected)
    assert getattr(loss_fn, "reduction", None) != "none"
    assert_identical(data, retargeted(target))


def test_padded_sequences_count_by_token():
    def model():
        torch.manual_seed(0)
        return nn.Conv1d(4, 3, 1)

    data = [(torch.randn(n, 4, 5), torch.randint(3, (n, 5))) for n in (6, 2)]
    loss_fn = nn.CrossEntropyLoss(ignore_index=0)
    expected = by_hand(model(), loss_fn, data, count=lambda y: int((y != 0).sum()))
    torch.testing.assert_close(trained(model(), loss_fn, data, tb.Mixup()), expected)


@pytest.mark.parametrize(
    "options", [{}, {"master_weights": True}, {"master_weights": True, "flat_master": True}]
)
def test_fp16_gives_the_same_gradient(options, device):
    data, loss_fn = batches((8, 3)), nn.CrossEntropyLoss(CLASS_WEIGHTS.clone())
    expected = by_hand(mlp(), loss_fn, data, count=weighed)
    handlers = tb.Mixup(), tb.MixedPrecision(init_scale=256, **options)
    actual = trained(
        mlp().to(device), loss_fn.to(device), batches((8, 3), device=device), *handlers
    )
    torch.testing.assert_close(actual, expected, atol=2e-3, rtol=0, check_device=False)


def test_blended_targets_give_the_same_cross_entropy():
    expected = by_hand(mlp(), nn.CrossEntropyLoss(), batches())
    mixup = tb.Mixup(blend_targets=True, num_classes=3)
    torch.testing.assert_close(trained(mlp(), nn.CrossEntropyLoss(), batches(), mixup), expected)


def test_the_model_can_do_the_blending():
    class Blending(nn.Sequential):
        def forward(self, x, partner, weight):
            return super().forward(weight[:, None] * x + (1 - weight[:, None]) * partner)

    expected = by_hand(mlp(), nn.CrossEntropyLoss(), batches())
    actual = trained(Blending(*mlp()), F.cross_entropy, batches(), tb.Mixup(blend_inputs=False))
    torch.testing.assert_close(actual, expected)


def own_step(model, mixup, use_mixed_loss=True):
    stepper = tb.Stepper(model, torch.optim.SGD(model.parameters(), lr=0))

    def train_step(engine, batch):
        with stepper.forward(*batch) as step:
            loss_fn = step.loss_fn if use_mixed_loss else F.cross_entropy
            loss = loss_fn(model(step.inputs), step.target)
        return stepper.backward(loss)

    trainer = Engine(train_step)
    stepper.attach(trainer)
    mixup.attach(trainer)
    trainer.run(batches([8]))
    return gradients_of(model.named_parameters())


def test_works_in_a_step_function_of_the_users():
    expected = by_hand(mlp(), F.cross_entropy, batches([8]))
    torch.testing.assert_close(own_step(mlp(), tb.Mixup(loss_fn=F.cross_entropy)), expected)
    with pytest.raises(RuntimeError, match="loss_fn="):
        own_step(mlp(), tb.Mixup())
    with pytest.raises(RuntimeError, match="did not use"):
        own_step(mlp(), tb.Mixup(loss_fn=F.cross_entropy), use_mixed_loss=False)


@pytest.mark.parametrize("alpha", [0.01, 0.4, 2])
def test_each_sample_has_its_own_weight_from_the_folded_beta_distribution(alpha):
    shares = []

    class Spy(nn.Linear):
        def forward(self, x, partner, weight):
            shares.extend(weight.tolist())
            return super().forward(x)

    trained(Spy(4, 3), F.cross_entropy, batches([4000]), tb.Mixup(alpha, blend_inputs=False))
    for point in (0.55, 0.7, 0.95):
        expected = 2 * scipy.stats.beta(alpha, alpha).cdf(point) - 1
        assert sum(each < point for each in shares) / 4000 == pytest.approx(expected, abs=0.025)


def test_torchs_losses_are_mixed_without_reading_a_tensor():
    model = mlp()
    loss_fn = nn.CrossEntropyLoss(CLASS_WEIGHTS)
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=0.1), loss_fn)
    tb.Mixup().attach(trainer)
    tb.GradientAccumulation(2).attach(trainer)
    data = batches()
    with CountOperations() as counter:
        trainer.run(data)
    assert counter.reads == 0


def test_class_weights_hidden_in_a_function_keep_their_meaning():
    hidden, shown = mlp(), mlp()
    torch.manual_seed(0)
    trained(hidden, lambda p, y: F.cross_entropy(p, y, CLASS_WEIGHTS), batches(), tb.Mixup())
    torch.manual_seed(0)
    trained(shown, nn.CrossEntropyLoss(CLASS_WEIGHTS), batches(), tb.Mixup())
    torch.testing.assert_close(hidden.state_dict(), shown.state_dict())


def test_a_loss_that_compares_samples_is_refused_before_an_update():
    def dice(p, y):
        chances = p.softmax(1)
        return -(chances * F.one_hot(y, 3)).sum() / (chances[:, 0].sum() + 1)

    with pytest.raises(ValueError, match="blend_targets=True"):
        trained(model := mlp(), dice, batches(), tb.Mixup())
    torch.testing.assert_close(model.state_dict(), mlp().state_dict())


@pytest.mark.parametrize(
    ("batch", "options", "message"),
    [
        ((torch.ones(4, 4).long(), torch.ones(4).long()), {}, "blend_inputs=False"),
        ((torch.ones(5, 4), torch.ones(4).long()), {}, "batch dimension first"),
        (batches()[0], {"blend_targets": True}, "num_classes="),
        (batches()[0], {"blend_targets": True, "num_classes": 2}, "not one of the classes"),
    ],
)
def test_a_batch_that_cannot_be_mixed_names_the_fix(batch, options, message):
    with pytest.raises((TypeError, ValueError, RuntimeError), match=message):
        trained(mlp(), F.cross_entropy, [batch], tb.Mixup(**options))


@pytest.mark.parametrize("reduction", ["mean", "sum"])
def test_a_loss_that_squeezes_is_mixed_like_one_that_does_not(reduction):
    class Squeezing:
        def __call__(self, prediction, target):
            return F.binary_cross_entropy_with_logits(
                prediction.squeeze(), target, reduction=reduction
            )

    Squeezing.reduction = reduction  # it tells of its reduction, which cannot be changed
    model, data = nn.Linear(4, 1), [(torch.randn(6, 4), torch.rand(6).round())]
    torch.manual_seed(1)
    expected = by_hand(
        model,
        lambda prediction, y: F.binary_cross_entropy_with_logits(prediction[:, 0], y),
        data,
        summed=reduction == "sum",
    )
    model.zero_grad()
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), lr=0), Squeezing())
    tb.Mixup().attach(trainer)
    seen = {}
    trainer.on(tb.StepEvents.BACKWARD_COMPLETED)(
        lambda: seen.update(gradients_of(model.named_parameters()))
    )
    torch.manual_seed(1)
    trainer.run(data)
    torch.testing.assert_close(seen, expected)


def test_a_tiny_alpha_hardly_mixes():
    model, x, seen = mlp(), torch.randn(1000, 4), []
    model.register_forward_pre_hook(lambda _, inputs: seen.append(inputs[0]))
    trainer = tb.create_trainer(model, torch.optim.SGD(model.parameters(), 0), F.cross_entropy)
    tb.Mixup(1e-5).attach(trainer)
    trainer.run([(x, torch.randint(3, (1000,)))])
    mixed = next(inputs for inputs in seen if len(inputs) == 1000)
    assert ((mixed - x).abs().amax(1) > 1e-3).sum() < 5
