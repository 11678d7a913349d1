"""Layers whose `reset`, buffers, names or rates are not what a plain model's are."""

import copy

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm

import ignite_tb_ext as tb
from tests.support import assert_identical, batches, joined, mlp, sgd

pytestmark = pytest.mark.filterwarnings("error::UserWarning:ignite_tb_ext")


def trainer_for(model, *handlers, optimizer=None):
    trainer = tb.create_trainer(model, optimizer or sgd(model), F.cross_entropy)
    for handler in handlers:
        handler.attach(trainer)
    return trainer


class Head(nn.Sequential):
    def reset(self, num_classes):
        self.append(nn.Linear(3, num_classes))


class Initialising(nn.Sequential):
    def reset(self):
        self[0].reset_parameters()
        self[1][0].weight.data.normal_()


class Remembering(nn.Module):
    hidden = 0

    def forward(self, x):
        self.hidden = 0.5 * self.hidden + x.detach().mean()
        return x + self.hidden

    def reset(self):
        self.hidden = 0


@pytest.mark.parametrize("kind", [Head, Initialising])
def test_only_a_reset_of_hidden_state_takes_effect_unasked(kind):
    def outcome(kind):
        data, ema = batches(), tb.EMA(0.5)
        model = kind(nn.BatchNorm1d(4), mlp(), Remembering())
        data[1][0].fill_(torch.nan)
        trainer_for(model, ema, tb.SkipNonFinite()).run(data)
        tb.summary(model, data[0][0])
        return tb.predict(model, data[:1]), ema.model.state_dict(), model.state_dict()

    assert_identical(found := outcome(kind), outcome(nn.Sequential))
    assert found[0].isfinite().all()


def test_a_skip_leaves_a_metric_in_the_model_alone():
    metric = pytest.importorskip("torchmetrics").SumMetric()
    model, data = nn.Sequential(mlp()), batches()
    model[0][0].metric = metric
    model.register_forward_hook(lambda *_: metric.update(1))
    data[2][0].fill_(torch.nan)
    trainer_for(model, tb.SkipNonFinite()).run(data)
    assert metric.compute() == 4


class Rotary(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("frequency", torch.tensor(0.9234567))

    def forward(self, positions):
        self.angles = positions * self.frequency
        return self.angles.cos()


def test_master_weights_round_no_buffer_and_no_input_before_a_weight():
    model = nn.Sequential(Rotary(), spectral_norm(nn.Linear(4, 4)), mlp())
    x, precision = torch.arange(997.0, 1005).view(2, 4), tb.MixedPrecision
    trainer_for(model, precision(torch.bfloat16, master_weights=True)).run([(x, torch.arange(2))])
    assert_identical(model[0].angles, x * torch.tensor(0.9234567))
    assert model[2][0].weight.dtype == torch.bfloat16
    assert model.eval()(x).dtype == torch.float32


def test_a_transformer_with_master_weights_evaluates_a_padded_batch():
    encoder = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, 8, batch_first=True), 1).eval()
    x, padding = torch.randn(2, 3, 4), torch.arange(3) > torch.tensor([[1], [2]])
    expected = encoder(x, src_key_padding_mask=padding)[~padding]
    trainer = trainer_for(
        encoder, precision := tb.MixedPrecision(torch.bfloat16, master_weights=True)
    )
    with torch.no_grad():
        found = encoder(x, src_key_padding_mask=padding)[~padding]
    torch.testing.assert_close(found, expected, atol=0.05, rtol=0)
    precision.detach(trainer)
    assert encoder.use_nested_tensor


class TwoTasks(nn.Module):
    def __init__(self):
        super().__init__()
        self.norms, self.body = nn.ModuleList(nn.BatchNorm1d(4) for _ in range(3)), mlp()

    def forward(self, x, task=0):
        return self.body(self.norms[task](x.sub_(1)))


@pytest.mark.parametrize("make", [tb.EMA, lambda: tb.WeightAveraging(1)])
def test_a_refit_has_every_call_of_the_step_and_spares_the_layers_that_none_reaches(make):
    model, data = TwoTasks(), batches()
    optimizer = sgd(model)
    model.norms[2].running_mean.fill_(7)

    def step(engine, batch):
        model.eval()(batch[0] + 100)
        model.train()
        optimizer.zero_grad()
        F.cross_entropy(model(batch[0] + 1) + model(batch[0] + 6, task=1), batch[1]).backward()
        optimizer.step()

    (average := make()).attach(trainer := Engine(step))
    trainer.run(data)
    mean = joined(data)[0].mean(0)
    found = torch.stack([norm.running_mean for norm in average.model.norms])
    torch.testing.assert_close(found, torch.stack([mean, mean + 5, 0 * mean + 7]))


def test_a_plateau_scheduler_is_not_made_to_raise_the_loss():
    scheduler = torch.optim.lr_scheduler.ReduceLROnPlateau(sgd(mlp()), "max")
    with pytest.raises(ValueError, match="metric='accuracy'"):
        tb.Schedule(scheduler)


def test_weight_decay_spares_a_gated_norm_and_no_layer_that_only_has_the_word():
    class RMSNormGated(nn.Module):
        def __init__(self):
            super().__init__()
            self.weight, self.gate = nn.Parameter(torch.ones(1, 4)), nn.SiLU()

        def forward(self, x):
            return self.gate(x * self.weight)

    model = nn.Sequential(RMSNormGated(), type("WeightNormLinear", (nn.Linear,), {})(4, 3))
    model.register_forward_hook(lambda *call: 0 * call[2])
    before, optimizer = copy.deepcopy(model), torch.optim.SGD(model.parameters(), 0.1)
    decay = tb.WeightDecay(0.5, normalization=False)
    trainer_for(model, decay, optimizer=optimizer).run(batches()[:1])
    assert_identical(model[0], before[0])
    torch.testing.assert_close(model[1].weight, 0.95 * before[1].weight)


def test_a_new_group_gets_the_optimizers_own_rate_if_that_is_a_tensor():
    def rates(rate):
        optimizer = torch.optim.AdamW((model := mlp())[2].parameters(), rate)
        trainer = trainer_for(model, tb.WarmupDecay(warmup=0.5, decay=0), optimizer=optimizer)
        add = Events.ITERATION_COMPLETED(once=1)
        trainer.on(add)(lambda: optimizer.add_param_group({"params": model[0].parameters()}))
        trainer.run(batches())
        return [float(group["lr"]) for group in optimizer.param_groups]

    assert rates(torch.tensor(0.1)) == pytest.approx([0.1, 0.1])


@pytest.mark.parametrize(
    "make", [tb.WarmupDecay, lambda: tb.OneCycle(1), lambda: tb.WeightDecay(1)]
)
def test_an_optimizer_without_a_rate_is_refused(make):
    optimizer = sgd(model := mlp())
    optimizer.param_groups[0]["lr"] = None
    with pytest.raises(ValueError, match="relative_step=False"):
        trainer_for(model, make(), optimizer=optimizer).run(batches())


def test_averaging_gives_no_warning_where_the_epochs_are_only_estimated():
    trainer = create_supervised_trainer(
        model := mlp(), sgd(model), F.cross_entropy, gradient_accumulation_steps=4
    )
    tb.MaxUpdates(8).attach(trainer)
    (average := tb.WeightAveraging(5)).attach(trainer)
    assert trainer.run(batches()).epoch == 8
    assert not average.model[0].weight.equal(model[0].weight)
