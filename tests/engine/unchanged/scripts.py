"""Step functions in the shapes that people write, none of which knows of this library.

Each takes its noise from the batch, so that one big batch has a meaning. With `amp` it has an
autocast block and loss scalers of its own, as the reference for `MixedPrecision`.
"""

import random
from contextlib import nullcontext
from itertools import chain
from types import SimpleNamespace

import torch
import torch.nn.functional as F
from ignite.engine import Engine, Events, create_supervised_trainer
from torch import nn

from tests.support import mlp

SCALE = 256.0


class Calls(nn.Module):
    """A module of the user's own: `compile` in place passes over those of torch."""

    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, x):
        return self.inner(x)


def data(sizes, dtype=torch.float64):
    """Batches of inputs, labels of which some are padding, and noise."""
    generator, found = torch.Generator().manual_seed(3), []
    for size in sizes:
        x, noise = torch.randn(2, size, 4, generator=generator, dtype=dtype)
        y = torch.randint(-1, 3, (size,), generator=generator)
        y[0] = 1
        found.append((x, noise, y.masked_fill(y < 0, -100)))
    return found


def adam(*modules):
    return torch.optim.Adam(chain(*(module.parameters() for module in modules)), 0.01, eps=1e-3)


def precision(amp):
    return torch.autocast("cpu", torch.float16) if amp else nullcontext()


def scaler_if(amp):
    return torch.amp.GradScaler("cpu", SCALE, enabled=amp)


def script(step, **modules):
    return SimpleNamespace(step=step, engine=Engine(step), modules=nn.ModuleDict(modules))


def supervised(dtype, amp=False):
    model = mlp(dtype=dtype)
    optimizer = adam(model)
    if not amp:
        engine = create_supervised_trainer(
            model, optimizer, F.cross_entropy, prepare_batch=lambda batch, **_: batch[::2]
        )
        return script(engine._process_function, model=model)
    scaler = scaler_if(amp)

    def step(engine, batch):
        optimizer.zero_grad()
        with precision(amp):
            loss = F.cross_entropy(model(batch[0]), batch[2])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return script(step, model=model)


def classifier(dtype, amp=False):
    """With a scaler, clipping, and `zero_grad` at the end."""
    model = mlp(dtype=dtype)
    optimizer, scaler = adam(model), scaler_if(True)

    def step(engine, batch):
        model.train()
        with precision(amp):
            loss = F.cross_entropy(model(batch[0]), batch[2])
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 0.05)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad(set_to_none=False)
        return {"batch loss": loss.item()}

    return script(step, model=model)


def vae(dtype, amp=False):
    """Two modules under one optimizer, and a loss that is a sum."""
    encoder, decoder = mlp(4, 8, dtype), mlp(4, 4, dtype, seed=1)
    optimizer, scaler = adam(encoder, decoder), scaler_if(amp)

    def step(engine, batch):
        x, noise, _ = batch
        optimizer.zero_grad()
        with precision(amp):
            mean, log_variance = encoder(x).chunk(2, 1)
            made = decoder(mean + noise * (0.5 * log_variance).exp())
            divergence = -0.5 * (1 + log_variance - mean**2 - log_variance.exp()).sum()
            loss = F.mse_loss(made, x, reduction="sum") + divergence
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        return loss.item(), divergence.item()

    return script(step, encoder=encoder, decoder=decoder)


def shared_loss(dtype, amp=False):
    """One backward pass for two networks, whose gradients the step clamps through `.data`."""
    body, head = mlp(4, 4, dtype), mlp(4, 3, dtype, seed=1)
    optimizers, scaler = [adam(body), torch.optim.SGD(head.parameters(), 0.1, 0.9)], scaler_if(amp)

    def step(engine, batch):
        with precision(amp):
            loss = F.cross_entropy(head(body(batch[0])), batch[2])
        for optimizer in optimizers:
            optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.unscale_(optimizers[1])
        for parameter in head.parameters():
            parameter.grad.data.clamp_(-0.05, 0.05)
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    return script(step, body=body, head=head)


def two_terms(dtype, amp=False):
    """A mean over the labels and a mean over the samples, with two optimizers for one model."""
    model = mlp(dtype=dtype)
    matrices, vectors = ([p for p in model.parameters() if p.ndim == n] for n in (2, 1))
    optimizers = torch.optim.SGD(matrices, 0.1, 0.9), torch.optim.Adam(vectors, 0.01, eps=1e-3)
    scaler = scaler_if(amp)

    def step(engine, batch):
        model.zero_grad()
        with precision(amp):
            output = model(batch[0])
            loss = F.cross_entropy(output, batch[2]) + F.mse_loss(output, batch[1][:, :3])
        scaler.scale(loss).backward()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()

    return script(step, model=model)


def adversarial(dtype, amp=False):
    """A first backward pass only for the gradient of the input."""
    model = mlp(dtype=dtype)
    optimizer, scaler = adam(model), scaler_if(amp)

    def step(engine, batch):
        x = batch[0].clone().requires_grad_()
        with precision(amp):
            attack = F.cross_entropy(model(x), batch[2], reduction="sum")
        attack.backward()
        optimizer.zero_grad()
        with precision(amp):
            loss = F.cross_entropy(model(x.detach() + 0.1 * x.grad.sign()), batch[2])
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()

    return script(step, model=model)


def dcgan(dtype, amp=False, wrap=None):
    """The critic comes first, with a backward pass for the real samples and one for the fakes."""
    generator, critic = mlp(4, 4, dtype), mlp(4, 1, dtype, seed=1)
    if wrap:
        generator, critic = wrap(generator), wrap(critic)
    for_generator, for_critic = adam(generator), adam(critic)
    scalers = scaler_if(amp), scaler_if(amp)

    def step(engine, batch):
        real, noise, _ = batch
        critic.zero_grad()
        with precision(amp):
            on_real = F.softplus(-critic(real)).mean()
        scalers[0].scale(on_real).backward()
        with precision(amp):
            fake = generator(noise)
            on_fake = F.softplus(critic(fake.detach())).mean()
        scalers[0].scale(on_fake).backward()
        scalers[0].step(for_critic)
        generator.zero_grad()
        with precision(amp):
            fooling = F.softplus(-critic(fake)).mean()
        scalers[1].scale(fooling).backward()
        scalers[1].step(for_generator)
        for scaler in scalers:
            scaler.update()
        return {"errD": (on_real + on_fake).item(), "errG": fooling.item()}

    return script(step, generator=generator, critic=critic)


class Pool:
    """With a `state_dict`, since `AutoResume` does not store what merely looks like samples."""

    def __init__(self):
        self.pairs, self.draws = [], random.Random(0)

    def __call__(self, pairs):
        for pair in pairs.detach():
            self.pairs.append(pair)
            yield self.pairs.pop(self.draws.randrange(4)) if len(self.pairs) > 3 else pair

    def state_dict(self):
        return {"pairs": list(self.pairs), "draws": self.draws.getstate()}

    def load_state_dict(self, state):
        self.pairs = list(state["pairs"])
        self.draws.setstate(state["draws"])


def cyclegan(dtype, amp=False):
    """The generators come first, through critics that are not frozen. Fakes wait in a pool."""
    there, back = mlp(4, 4, dtype), mlp(4, 4, dtype, seed=1)
    judge_a, judge_b = mlp(4, 1, dtype, seed=2), mlp(4, 1, dtype, seed=3)
    generators, critics = adam(there, back), adam(judge_a, judge_b)
    scalers, from_pool = (scaler_if(amp), scaler_if(amp)), Pool()

    def step(engine, batch):
        a, b, _ = batch
        generators.zero_grad()
        with precision(amp):
            fake_b, fake_a = there(a), back(b)
            fooling = (judge_b(fake_b) - 1).square().mean() + (judge_a(fake_a) - 1).square().mean()
            loss = fooling + 10 * (F.l1_loss(back(fake_b), a) + F.l1_loss(there(fake_a), b))
        scalers[0].scale(loss).backward()
        scalers[0].step(generators)
        critics.zero_grad()
        old = torch.stack(list(from_pool(torch.stack([fake_a, fake_b], 1))))
        for judge, real, fake in ((judge_a, a, old[:, 0]), (judge_b, b, old[:, 1])):
            with precision(amp):
                loss = (judge(real) - 1).square().mean() + judge(fake).square().mean()
            scalers[1].scale(loss).backward()
        scalers[1].step(critics)
        for scaler in scalers:
            scaler.update()

    return script(step, there=there, back=back, judge_a=judge_a, judge_b=judge_b)


def reinforce(dtype, amp=False, reduce=torch.sum):
    """An epoch is an episode. The step only acts, and a handler makes the update."""
    policy, episode = mlp(dtype=dtype), []
    optimizer, scaler = adam(policy), scaler_if(amp)

    def step(engine, batch):
        with precision(amp):
            choice = torch.distributions.Categorical(logits=policy(batch[0][0]))
            action = choice.sample()
            episode.append(-choice.log_prob(action) * batch[1][0, action])

    def learn():
        optimizer.zero_grad()
        scaler.scale(reduce(torch.stack(episode))).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(policy.parameters(), 2.0)
        scaler.step(optimizer)
        scaler.update()
        episode.clear()

    made = script(step, policy=policy)
    made.engine.add_event_handler(Events.EPOCH_COMPLETED, learn)
    made.learn = learn
    return made


def in_plain_loop(made, batches, epochs=1):
    """Call the step function with no engine. Returns the weights."""
    engine = SimpleNamespace(state=SimpleNamespace(iteration=0))
    torch.manual_seed(5)
    for _ in range(epochs):
        for batch in batches:
            engine.state.iteration += 1
            made.step(engine, batch)
        getattr(made, "learn", list)()
    return made.modules.state_dict()


def with_handlers(made, batches, *handlers, epochs=1):
    for handler in handlers:
        handler.attach(made.engine)
    torch.manual_seed(5)
    made.engine.run(batches, max_epochs=epochs)
    return made.modules.state_dict()


LIKE_ONE_BIG_BATCH = [supervised, classifier, vae, shared_loss, two_terms, adversarial, cyclegan]
ALL = [*LIKE_ONE_BIG_BATCH, dcgan, reinforce]
