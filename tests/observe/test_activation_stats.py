import copy
import io

import pytest
import torch
import torch.nn.functional as F
from ignite.engine import Events, create_supervised_trainer
from torch import nn
from torch.utils.checkpoint import checkpoint

import ignite_tb_ext as tb
from ignite_tb_ext import (
    ActivationStats,
    MixedPrecision,
    StepEvents,
    StepEventsAdapter,
    create_gan_trainer,
    create_trainer,
)
from tests.support import Apply, assert_identical, batches, mlp, sgd, steps


def trainer_for(model, lr=0.0):
    return create_trainer(model, torch.optim.SGD(model.parameters(), lr), F.cross_entropy)


def first_point(model, batch, sink, **options):
    trainer = trainer_for(model)
    ActivationStats(sink, every=1, **options).attach(trainer)
    trainer.run([batch])
    return {tag.split("/", 2)[2]: series[0][1] for tag, series in sink.scalars.items()}


def has_hooks(model):
    return any(each._forward_hooks or each._forward_pre_hooks for each in model.modules())


def test_statistics_match_a_pass_by_hand(sink, device):
    layers = nn.Linear(4, 10), nn.ReLU(inplace=True), nn.Linear(10, 6), nn.Tanh(), nn.Linear(6, 3)
    model = nn.Sequential(*layers).to(device)
    model[0].bias.data[:3], model[0].bias.data[3:], model[2].bias.data[:2] = -100, 1, 100
    batch = batches([32], device=device)[0]
    found = first_point(model, batch, sink)

    for name in "01234":
        values = model[: int(name) + 1](batch[0]).detach().cpu().double().numpy()
        assert found[f"{name}/mean"] == pytest.approx(values.mean(), rel=1e-5)
        assert found[f"{name}/std"] == pytest.approx(values.std(), rel=1e-5)
    assert found["1/dead_share"] == pytest.approx(0.3)
    assert found["3/saturated_share"] == pytest.approx(2 / 6)
    assert len(found) == 12


@pytest.mark.parametrize(
    ("layer", "shape"), [(nn.Conv1d(2, 4, 1), (8, 2, 5)), (nn.Linear(2, 4), (8, 5, 2))], ids=str
)
def test_units_are_a_convolutions_channels_and_a_sequences_features(layer, shape, sink):
    layer.bias.data = torch.tensor([-100.0, 100, 100, 100])
    model = nn.Sequential(layer, nn.GELU(), nn.Flatten())
    found = first_point(model, (torch.randn(shape), torch.zeros(8).long()), sink)
    assert found["1/dead_share"] == 0.25


class TwoLayers(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.one, self.two, self.head = nn.Linear(4, 8), nn.Linear(8, 8), nn.Linear(8, 3)
        self.activation = activation
        for layer, dead in (self.one, 2), (self.two, 4):
            layer.bias.data[:dead], layer.bias.data[dead:] = -100, 10

    def forward(self, x):
        return self.head(self.activation(self.two(self.activation(self.one(x)))))


@pytest.mark.parametrize("activation", [nn.ReLU(), nn.ReLU(inplace=True), F.relu, torch.relu_])
def test_a_shared_or_functional_activation_is_named_after_each_layer(activation, sink):
    model, batch = TwoLayers(activation), batches()[0]
    model.two.weight.data /= 10
    found = first_point(model, batch, sink)
    shares = {tag: value for tag, value in found.items() if tag.endswith("share")}
    assert shares == {"one.relu/dead_share": 0.25, "two.relu/dead_share": 0.5}
    assert found["one.relu/mean"] == pytest.approx(model.one(batch[0]).relu().mean().item())


def test_a_parametrization_is_no_layer(sink):
    model = TwoLayers(F.relu)
    model.two = nn.utils.parametrizations.spectral_norm(nn.Linear(8, 8, bias=False))
    layers = {tag.partition("/")[0] for tag in first_point(model, batches()[0], sink)}
    assert layers == {"one", "one.relu", "two", "two.relu", "head"}


def test_a_layer_in_a_loop_gives_statistics_over_all_its_calls(sink):
    cell, squash = nn.Linear(4, 4), nn.Sigmoid()
    model = nn.ModuleDict({"cell": cell, "squash": squash})
    model.forward = lambda x: squash(cell(5 * squash(cell(x))))
    batch = batches()[0]
    found = first_point(model, batch, sink, layers="squash")
    both = torch.cat([squash(cell(batch[0])), model(batch[0])]).detach().numpy()
    assert found == pytest.approx(
        {"squash/mean": both.mean(), "squash/std": both.std(), "squash/saturated_share": 0}
    )


def test_hooks_exist_only_in_the_steps_that_are_due(sink):
    model, hooked = mlp(), []
    trainer = trainer_for(model)
    ActivationStats(sink, every=3).attach(trainer)
    model.forward = lambda x: hooked.append(has_hooks(model)) or nn.Sequential.forward(model, x)
    trainer.run(batches())
    assert hooked == [False, False, True, False]
    assert not has_hooks(model)


def test_hooks_that_an_exception_left_behind_do_no_harm(sink):
    model = mlp()
    trainer = trainer_for(model)
    ActivationStats(sink, every=1).attach(trainer)
    with pytest.raises(RuntimeError, match="shapes"):
        trainer.run([(torch.ones(2, 5), torch.zeros(2).long())])
    torch.save(model, io.BytesIO())
    model(torch.ones(2, 4))
    assert not has_hooks(model)


class FrozenEncoder(nn.Module):
    """In eval mode and without gradients, torch runs its fused kernel, unless there are hooks."""

    def __init__(self):
        super().__init__()
        layer = nn.TransformerEncoderLayer(4, 2, 16, activation=nn.ReLU(), batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2).requires_grad_(False)
        self.head = nn.Linear(4, 3)

    def forward(self, x):
        return self.head(self.encoder.eval()(torch.stack([x, x.flip(1), x**2], 1)).mean(1))


class Checkpointed(nn.Module):
    def __init__(self):
        super().__init__()
        self.one, self.norm, self.head = nn.Linear(4, 8), nn.BatchNorm1d(8), nn.Linear(8, 3)

    def forward(self, x):
        hidden = checkpoint(lambda x: F.relu(self.norm(self.one(x))), x, use_reentrant=False)
        return self.head(hidden)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("kind", [FrozenEncoder, Checkpointed])
def test_models_that_notice_being_looked_at_train_as_before(kind, sink):
    plain = kind()
    watched = copy.deepcopy(plain)
    trainer_for(plain, 0.1).run(batches())
    trainer = trainer_for(watched, 0.1)
    ActivationStats(sink, every=1).attach(trainer)
    trainer.run(batches())
    assert_identical(watched, plain)
    assert steps(sink.scalars["model/activations/head/std"]) == [1, 2, 3, 4]


def test_a_compiled_model_is_left_alone_with_one_warning(sink):
    graphs = []
    torch.compiler.reset()
    model = torch.compile(mlp(), backend=lambda graph, inputs: graphs.append(graph) or graph)
    trainer = trainer_for(model)
    ActivationStats(sink, every=2).attach(trainer)
    with pytest.warns(UserWarning, match="compiled") as caught:
        trainer.run(batches())
    assert (len(caught), len(graphs), sink.records) == (1, 1, [])


@pytest.mark.parametrize(("layers", "warned"), [(None, 1), (["0.0", "1"], 1), (["1"], 0)])
def test_a_compiled_part_is_named_if_it_was_wanted(sink, recwarn, layers, warned):
    body = torch.compile(nn.Sequential(nn.Linear(4, 4)), backend="eager")
    trainer = trainer_for(nn.Sequential(body, mlp()))
    ActivationStats(sink, every=2, layers=layers).attach(trainer)
    trainer.run(batches())
    assert sum("leaves out '0'" in str(each.message) for each in recwarn) == warned
    assert {tag.split("/")[2][0] for tag in sink.scalars} == {"1"}


def test_each_network_of_a_gan_is_logged_at_its_own_next_step(sink):
    generator, critic = mlp(2, 4), mlp(4, 1)
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    trainer = create_gan_trainer(generator, critic, *optimizers, latent_dim=2, critic_steps=3)
    ActivationStats(sink, every=2).attach(trainer)
    trainer.run(batches([8] * 6))
    assert steps(sink.scalars["critic/activations/1/mean"]) == [2, 4, 6]
    assert steps(sink.scalars["generator/activations/1/mean"]) == [3, 6]


@pytest.mark.parametrize(
    "event",
    [Events.ITERATION_STARTED(once=3), StepEvents.UPDATE_COMPLETED(once=2)],
    ids=lambda event: getattr(event, "name", None),
)
def test_on_an_adapter_and_an_event(event, sink):
    model = mlp()
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    trainer = create_supervised_trainer(model, optimizer, F.cross_entropy)
    StepEventsAdapter(model, optimizer).attach(trainer)
    ActivationStats(sink).attach(trainer, event=event)
    trainer.run(batches())
    assert steps(sink.scalars["model/activations/1/std"]) == [3]


def test_half_precision_does_not_overflow_the_statistics(sink):
    model, batch = nn.Sequential(nn.Linear(4, 3)), batches()[0]
    model[0].weight.data *= 5000
    trainer = trainer_for(model)
    MixedPrecision().attach(trainer)
    ActivationStats(sink, every=1).attach(trainer)
    trainer.run([batch])
    expected = model(batch[0]).std(correction=0).item()
    assert sink.scalars["model/activations/0/std"] == [(1, pytest.approx(expected, rel=1e-2))]


def test_a_layer_that_is_not_there_is_refused(sink):
    with pytest.raises(ValueError, match=r"'decoder', which is not in the model"):
        first_point(mlp(), batches()[0], sink, layers=["decoder"])
    with pytest.raises(TypeError, match="names of modules"):
        ActivationStats(sink, layers=[nn.ReLU])


def test_a_linear_layer_keeps_its_units_when_they_are_unflattened(sink):
    layers = nn.Linear(4, 32), nn.Unflatten(1, (2, 4, 4)), nn.ReLU(), nn.Flatten(), nn.Linear(32, 3)
    layers[0].bias.data = torch.tensor([-100.0] * 8 + [100.0] * 24)
    ActivationStats(sink, every=1).attach(trainer := trainer_for(nn.Sequential(*layers)))
    trainer.run(batches([8]))
    assert sink.scalars["model/activations/2/dead_share"] == [(1, 0.25)]


class NewGELUActivation(nn.Module):
    def forward(self, x):
        return 0.5 * x * (1 + torch.tanh(0.797885 * (x + 0.044715 * x**3)))


@pytest.mark.parametrize(
    ("activation", "name"),
    [
        (NewGELUActivation(), "1"),
        (Apply(F.gelu), "0.relu"),
        (Apply(F.silu), "0.relu"),
        (Apply(lambda x: F.leaky_relu(x, 1e-4)), "0.relu"),
    ],
)
def test_rectifiers_that_are_not_torchs_modules_are_measured_whole(activation, name, sink):
    model, batch = nn.Sequential(nn.Linear(4, 8), activation, nn.Linear(8, 3)), batches()[0]
    model[0].bias.data[:2], model[0].bias.data[2:] = -20, 3
    found = first_point(model, batch, sink)
    assert {tag: x for tag, x in found.items() if "share" in tag} == {f"{name}/dead_share": 0.25}
    assert found[f"{name}/mean"] == pytest.approx(model[:2](batch[0]).mean().item())


def test_the_units_after_a_layer_norm_over_channels_are_the_channels(sink):
    class LayerNorm2d(nn.LayerNorm):
        def forward(self, x):
            return super().forward(x.movedim(1, -1)).movedim(-1, 1)

    model = nn.Sequential(LayerNorm2d(4), nn.ReLU(), nn.Flatten())
    model[0].bias.data[:3] = -50
    found = first_point(model, (torch.randn(2, 4, 4, 4), torch.arange(2)), sink)
    assert found["1/dead_share"] == 0.75


def test_all_the_microbatches_of_a_batch_count(sink):
    model = nn.Sequential(nn.Linear(4, 64), nn.ReLU(), nn.Linear(64, 3))
    x, y = torch.randn(9, 4), torch.arange(9) % 3
    hidden = model[:2](x).detach()
    trainer = tb.create_trainer(model, sgd(model), F.cross_entropy)
    tb.Microbatches(2).attach(trainer)
    tb.ActivationStats(sink, every=1).attach(trainer)
    trainer.run([(x, y)])
    found = [sink.scalars[f"model/activations/1/{name}"][0][1] for name in ("mean", "dead_share")]
    expected = torch.stack([hidden.mean(), (hidden == 0).all(0).float().mean()])
    assert found == pytest.approx(expected.tolist(), rel=1e-5)
