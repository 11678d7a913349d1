import pytest
import torch
import torch.nn.functional as F
from torch import nn

import ignite_tb_ext as tb
from ignite_tb_ext import (
    GanLoss,
    GradientAccumulation,
    GradientStats,
    LossLogger,
    MixedPrecision,
    StepEvents,
    create_gan_trainer,
)
from tests.support import assert_identical, batches, joined, mlp, relative_error, sgd, steps

BCE = F.binary_cross_entropy_with_logits
REFERENCE = {
    "non_saturating": (
        lambda r, f: BCE(r, torch.ones_like(r)) + BCE(f, torch.zeros_like(f)),
        lambda f: BCE(f, torch.ones_like(f)),
    ),
    "hinge": (
        lambda r, f: (1 - r).clamp(min=0).mean() + (1 + f).clamp(min=0).mean(),
        lambda f: -f.mean(),
    ),
    "wasserstein": (lambda r, f: (f - r).mean(), lambda f: -f.mean()),
    "own": (lambda r, f: ((r - 1) ** 2 + f**2).mean(), lambda f: ((f - 1) ** 2).mean()),
}


def pair(latent=2, seen=4, dtype=torch.float64):
    generator, critic = mlp(latent, 4, dtype, seed=2), mlp(seen, 1, dtype, seed=3)
    return generator, critic, sgd(generator), sgd(critic)


def reals(count=6, dtype=torch.float64):
    return [x for x, _ in batches([8] * count, dtype)]


def update(optimizer, loss):
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()


def assert_same_networks(ours, theirs):
    for one, other in zip(ours[:2], theirs[:2], strict=True):
        assert relative_error(one.state_dict(), other.state_dict()) < 1e-12


@pytest.mark.parametrize("critic_steps", [1, 3])
@pytest.mark.parametrize("name", REFERENCE)
def test_follows_a_hand_written_loop(name, critic_steps):
    ours, theirs = pair(), pair()
    critic_loss, generator_loss = REFERENCE[name]
    loss = GanLoss(critic_loss, generator_loss) if name == "own" else name
    torch.manual_seed(5)
    create_gan_trainer(*ours, latent_dim=2, loss=loss, critic_steps=critic_steps).run(reals())

    generator, critic, generator_optimizer, critic_optimizer = theirs
    torch.manual_seed(5)
    for iteration, real in enumerate(reals(), 1):
        fake = generator(torch.randn(8, 2, dtype=real.dtype)).detach()
        total = critic_loss(critic(real), critic(fake))
        if name == "wasserstein":
            between = fake.lerp(real, torch.rand(8, 1, dtype=real.dtype)).requires_grad_()
            (slope,) = torch.autograd.grad(critic(between).sum(), between, create_graph=True)
            total = total + 10 * ((slope.norm(dim=1) - 1) ** 2).mean()
        update(critic_optimizer, total)
        if iteration % critic_steps == 0:
            fake = generator(torch.randn(8, 2, dtype=real.dtype))
            update(generator_optimizer, generator_loss(critic(fake)))

    assert_same_networks(ours, theirs)


class Conditional(nn.Module):
    def __init__(self, critic):
        super().__init__()
        self.critic = critic

    def forward(self, source, image):
        return self.critic(torch.cat([source, image], 1))


@pytest.mark.parametrize("conditional", [False, True])
def test_image_to_image_with_a_content_loss(conditional):
    ours, theirs = ([*pair(4, 8 if conditional else 4)] for _ in range(2))
    if conditional:
        ours[1], theirs[1] = Conditional(ours[1]), Conditional(theirs[1])
    data = [(real.sin(), real) for real in reals()]
    options = {"content_loss": F.l1_loss, "content_weight": 3, "conditional": conditional}
    create_gan_trainer(*ours, latent_dim=None, **options).run(data)

    generator, critic, generator_optimizer, critic_optimizer = theirs
    critic_loss, generator_loss = REFERENCE["non_saturating"]
    for source, real in data:
        given, fake = (source,) * conditional, generator(source)
        update(critic_optimizer, critic_loss(critic(*given, real), critic(*given, fake.detach())))
        adversarial = generator_loss(critic(*given, fake))
        update(generator_optimizer, adversarial + 3 * F.l1_loss(fake, real))

    assert_same_networks(ours, theirs)


def test_the_generators_pass_leaves_no_gradients_on_the_critic():
    _, critic, *_ = networks = pair()
    critic[0].bias.requires_grad_(False)
    trainer = create_gan_trainer(*networks, latent_dim=2)

    @trainer.on(StepEvents.UPDATE_COMPLETED)
    def clear_the_critics_own(engine):
        if engine.state.step.name == "critic":
            critic.zero_grad()

    trainer.run(reals())
    assert [p.grad for p in critic.parameters()] == [None] * 4
    assert [p.requires_grad for p in critic.parameters()] == [True, False, True, True]


def test_filters_count_each_networks_windows_apart():
    trainer, seen = create_gan_trainer(*pair(), latent_dim=2, critic_steps=3), []

    @trainer.on(StepEvents.BACKWARD_COMPLETED(every=2))
    def note(engine):
        seen.append((engine.state.step.name, engine.state.iteration))

    trainer.run(reals())
    assert seen == [("critic", 2), ("critic", 4), ("critic", 6), ("generator", 6)]


def test_a_generator_that_seldom_updates_is_logged_at_its_next_update(sink):
    generator, *_ = networks = pair()
    trainer, truth = create_gan_trainer(*networks, latent_dim=2, critic_steps=5), {}
    GradientStats(sink, every=4).attach(trainer)
    LossLogger(sink, every=4).attach(trainer)

    @trainer.on(StepEvents.UPDATE_COMPLETED)
    def note(engine):
        if engine.state.step.name == "generator":
            norm = torch.cat([p.grad.flatten() for p in generator.parameters()]).norm()
            truth[engine.state.iteration] = norm.item(), engine.state.step.loss.item()

    trainer.run(reals(12))
    assert steps(sink.scalars["critic/gradients/global_norm"]) == [4, 8, 12]
    assert steps(sink.scalars["train/critic_loss"]) == [4, 8, 12]
    assert sink.scalars["train/generator_loss"] == [(i, truth[i][1]) for i in (5, 10)]
    norms = [(i, pytest.approx(truth[i][0])) for i in (5, 10)]
    assert sink.scalars["generator/gradients/global_norm"] == norms


def test_each_network_has_its_own_window():
    trainer, seen = create_gan_trainer(*pair(), latent_dim=2, critic_steps=2), []
    GradientAccumulation(3, only="critic").attach(trainer)
    GradientAccumulation(2, only="generator").attach(trainer)
    trainer.add_event_handler(
        StepEvents.UPDATE_COMPLETED,
        lambda engine: seen.append((engine.state.step.name[0], engine.state.iteration)),
    )
    trainer.run(reals(7))
    assert seen == [("c", 3), ("g", 4), ("c", 6), ("c", 7), ("g", 7)]


def test_the_critics_window_is_one_big_batch_although_the_generator_steps_inside_it():
    ours, theirs = pair(4), pair(4)
    ours[2].param_groups[0]["lr"] = 0.0
    data = [(x.sin(), x) for x, _ in batches((8, 3, 5), torch.float64)]
    trainer = create_gan_trainer(*ours, latent_dim=None, loss="hinge")
    GradientAccumulation(3, only="critic").attach(trainer)
    trainer.run(data)

    (source, real), (generator, critic, _, optimizer) = joined(data), theirs
    update(optimizer, REFERENCE["hinge"][0](critic(real), critic(generator(source))))
    assert_same_networks(ours, theirs)


def test_each_network_has_its_own_loss_scale(device):
    generator, critic, *optimizers = pair(dtype=torch.float32)
    generator.to(device), critic.to(device)
    generator[0].bias.register_hook(lambda gradient: gradient * torch.inf)
    before = {name: value.clone() for name, value in generator.state_dict().items()}
    trainer = create_gan_trainer(
        generator, critic, *optimizers, device, latent_dim=2, loss="wasserstein"
    )
    precision = MixedPrecision(init_scale=256)
    precision.attach(trainer)
    trainer.run(reals(3, torch.float32))
    assert precision.scales == {"critic": 256, "generator": 32}
    assert_identical(generator, before)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"loss": "wgan"}, "'wasserstein'"),
        ({"critic_steps": 0}, "critic_steps=1"),
        ({"content_loss": F.l1_loss}, "latent_dim=None"),
    ],
)
def test_bad_arguments_are_refused(options, message):
    with pytest.raises(ValueError, match=message):
        create_gan_trainer(*pair(), **options)


def test_a_generator_of_the_wrong_shape_is_named():
    with pytest.raises(ValueError, match=r"made shape \[8, 4\].*\[8, 2\]"):
        create_gan_trainer(*pair(), latent_dim=2).run([real[:, :2] for real in reals()])


def test_swapped_optimizers_are_refused():
    generator, critic, *optimizers = pair()
    with pytest.raises(ValueError, match="Swap the optimizers"):
        create_gan_trainer(generator, critic, *optimizers[::-1], latent_dim=2).run(reals())


class Labelled(nn.Module):
    def __init__(self, *layers):
        super().__init__()
        self.layers, self.shift = nn.Sequential(*layers), nn.Embedding(3, 1)

    def forward(self, x, labels):
        return self.layers(x + self.shift(labels).view(-1, 1, 1, 1))


def dcgan(*last):
    torch.manual_seed(0)
    critic = Labelled(nn.Conv2d(1, 2, 3), nn.Tanh(), nn.Conv2d(2, 1, 2), *last)
    return Labelled(nn.ConvTranspose2d(5, 1, 4)), critic


def test_noise_of_any_shape_with_labels_and_r1_matches_a_plain_loop(sink):
    data = [(torch.rand(6, 1, 4, 4), torch.randint(3, (6,))) for _ in range(3)]
    generator, critic = dcgan()
    optimizers = sgd(generator), sgd(critic)
    for real, labels in data:
        fake = generator(torch.randn(6, 5, 1, 1), labels).detach()
        scores = critic(real := real.clone().requires_grad_(), labels)
        (slope,) = torch.autograd.grad(scores.sum(), real, create_graph=True)
        penalty = 10 / 2 * slope.square().sum((1, 2, 3)).mean()
        optimizers[1].zero_grad()
        (F.softplus(-scores).mean() + F.softplus(critic(fake, labels)).mean() + penalty).backward()
        optimizers[1].step()
        optimizers[0].zero_grad()
        F.softplus(-critic(generator(torch.randn(6, 5, 1, 1), labels), labels)).mean().backward()
        optimizers[0].step()

    ours = dcgan()
    options = {"latent_dim": (5, 1, 1), "conditional": True, "r1": 10}
    trainer = tb.create_gan_trainer(*ours, *map(sgd, ours), **options)
    tb.Monitor(sink, images=data, loss_every=3, images_every=3).attach(trainer)
    trainer.run(data)
    for found, expected in zip(ours, (generator, critic), strict=True):
        torch.testing.assert_close(found.state_dict(), expected.state_dict())
    assert sink.scalars["train/loss_terms/critic/r1"] == [(3, pytest.approx(penalty.item()))]
    assert sorted(sink.images) == ["images/valid/generated", "images/valid/target"]
    with pytest.raises(TypeError, match="no labels"):
        tb.create_gan_trainer(*ours, *map(sgd, ours), **options).run([data[0][0]])


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("after", [[], [nn.Flatten(0)]])
def test_a_critic_that_ends_in_a_sigmoid_is_warned_of_unless_the_loss_is_the_users(after):
    def run(*last, **options):
        nets, data = dcgan(*last), [(torch.rand(6, 1, 4, 4), torch.randint(3, (6,)))] * 2
        options |= {"latent_dim": (5, 1, 1), "conditional": True}
        tb.create_gan_trainer(*nets, *map(sgd, nets), **options).run(data)

    with pytest.warns(UserWarning, match="Remove the sigmoid") as caught:
        run(nn.Sigmoid(), *after)
    assert len(caught) == 1
    run(nn.Sigmoid(), nn.Conv2d(1, 1, 1), *after)
    run(nn.Sigmoid(), loss=tb.GanLoss(lambda real, fake: (fake - real).mean(), torch.mean))
