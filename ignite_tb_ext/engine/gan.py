"""The ready engine for generative adversarial networks."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._checks import optional_function, positive_int, positive_number
from ignite_tb_ext._torch.batches import Device, call_model, split_batch
from ignite_tb_ext._torch.optimizers import Optimizers
from ignite_tb_ext._torch.outputs import first_item
from ignite_tb_ext.engine.gan_losses import (
    GanLoss,
    ends_in_sigmoid,
    gradient_penalty,
    r1_penalty,
    resolve_loss,
)
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.task import Task


def create_gan_trainer(
    generator: nn.Module,
    critic: nn.Module,
    generator_optimizer: Optimizers,
    critic_optimizer: Optimizers,
    device: Device = None,
    *,
    latent_dim: int | Sequence[int] | None = 64,
    loss: str | GanLoss = "non_saturating",
    critic_steps: int = 1,
    content_loss: Callable[[Tensor, Tensor], Tensor] | None = None,
    content_weight: float = 1.0,
    conditional: bool = False,
    non_blocking: bool = False,
    prepare_batch: Callable[..., Any] | None = None,
    model_fn: Callable[[nn.Module, Any], Any] = call_model,
    model_transform: Callable[[Any], Any] = first_item,
    output_transform: Callable[[Any, Tensor, Tensor, dict[str, Tensor]], Any] | None = None,
    r1: float = 0.0,
) -> Engine:
    """A plain Ignite engine that trains a GAN, as the networks `"generator"` and `"critic"`.

    Each iteration steps the critic. Every `critic_steps`-th then steps the generator, on fresh
    noise, and leaves no gradients on the critic.

    Args:
        generator: Makes images from noise, or from an input.
        critic: Scores images with raw logits, of any shape.
        generator_optimizer: The generator's optimizer, or a list of them.
        critic_optimizer: The critic's.
        device: Where to move batches.
        latent_dim: The size of one sample's noise, or its shape, such as DCGAN's `(100, 1, 1)`. A
            batch is then real images, or a tuple that starts with them. With None, a batch is
            `(input, real)`: image to image.
        loss: `"non_saturating"`, `"hinge"`, `"wasserstein"` (with a gradient penalty of weight
            10), or a `GanLoss` of your own.
        critic_steps: Critic updates for each update of the generator.
        content_loss: Image to image: `(generated, real) -> scalar`, added to the generator's loss.
        content_weight: What the content loss is multiplied by.
        conditional: With noise, a batch is `(real, labels)`, and the networks are called as
            `generator(noise, labels)` and `critic(image, labels)`. Image to image, the critic is
            called as `critic(input, image)`.
        non_blocking: Whether to move batches asynchronously.
        prepare_batch: `(batch, device, non_blocking) ->` a batch of the form above.
        model_fn: `(generator, input) -> output`.
        model_transform: `output -> generated images`.
        output_transform: `(input, real, generated, losses) -> state.output`. By default `losses`:
            detached tensors under `"critic_loss"` and `"generator_loss"`. The latter is from the
            generator's latest step; before its first, it is judged on the critic's fakes.
        r1: The γ of the R1 penalty (Mescheder et al. 2018), which adds `γ/2 · ‖∇ critic(real)‖²` to
            the critic's loss.

    Notes:
        - The built-in GAN losses take logits, and warn of a critic that ends in a sigmoid. The
          Wasserstein loss's gradient penalty is charted apart from the loss.

    Examples:
        >>> generator, critic = torch.nn.Linear(2, 4), torch.nn.Linear(4, 1)
        >>> optimizers = [torch.optim.Adam(net.parameters()) for net in (generator, critic)]
        >>> trainer = create_gan_trainer(generator, critic, *optimizers, latent_dim=2, loss="hinge")
        >>> sorted(trainer.run(loader).output)
        ['critic_loss', 'generator_loss']
    """
    losses = resolve_loss(loss)
    positive_int("critic_steps", critic_steps)
    positive_number("content_weight", content_weight, or_zero=True)
    positive_number("r1", r1, or_zero=True)
    optional_function("content_loss", content_loss, "torch.nn.L1Loss()")
    if latent_dim is not None:
        if isinstance(latent_dim, Sequence) and latent_dim:
            latent_dim = tuple(positive_int("latent_dim", size) for size in latent_dim)
        else:
            latent_dim = positive_int("latent_dim", latent_dim)
        if content_loss is not None:
            raise ValueError(
                "content_loss needs batches of (input, real), and noise is no input. Pass "
                "latent_dim=None."
            )
    task = Task(
        device=device,
        non_blocking=non_blocking,
        prepare_batch=prepare_batch,
        model_fn=model_fn,
        model_transform=model_transform,
        latent_dim=latent_dim,
        conditional=conditional and latent_dim is not None,
    )
    generator_stepper = Stepper(generator, generator_optimizer, "generator", task=task)
    critic_stepper = Stepper(critic, critic_optimizer, "critic")
    is_known = isinstance(loss, str)  # to be a mean over the samples

    def generate(source: Any, real: Tensor) -> Tensor:
        fake: Tensor = task.predict(generator, source)
        if fake.shape != real.shape:
            raise ValueError(
                f"The generator made shape {list(fake.shape)}, but the real batch has "
                f"{list(real.shape)}. Change the generator, or reshape in prepare_batch."
            )
        return fake

    def score(source: Any, images: Tensor) -> Any:
        if task.conditional:
            return critic(images, source[1])
        sources = source if type(source) is tuple else (source,)
        return critic(*sources, images) if conditional else critic(images)

    def step_critic(source: Any, real: Tensor, latest: dict[str, Tensor]) -> Tensor:
        generator.train()
        with critic_stepper.forward() as step:
            with torch.no_grad():
                fake = generate(source, real)
            real = real.detach().requires_grad_() if r1 else real
            # After a synchronised pass, DDP overwrites buffers that this graph has saved.
            unsynchronised = critic_stepper.replicas.unsynchronised
            with unsynchronised():
                real_scores = first_item(score(source, real))
            if isinstance(loss, str) and not isinstance(real_scores, Tensor):
                raise TypeError(
                    f"The {loss!r} loss takes one tensor of scores, but the critic gives a "
                    f"{type(real_scores).__name__}. Wrap it in a module that returns only its "
                    "logits, or pass a GanLoss of your own."
                )
            if not latest and isinstance(loss, str) and ends_in_sigmoid(real_scores):
                critic_stepper.warn_once(
                    "sigmoid",
                    f"The critic ends in a sigmoid, but the {loss!r} loss takes raw logits, so "
                    "both networks will learn poorly. Remove the sigmoid, or pass a GanLoss of "
                    "your own.",
                )
            with unsynchronised() if losses.gradient_penalty else nullcontext():
                fake_scores = first_item(score(source, fake))
            step.output = real_scores, fake_scores
            critic_loss = losses.critic(real_scores, fake_scores)
            if losses.gradient_penalty:
                penalty = gradient_penalty(lambda x: first_item(score(source, x)), real, fake)
                step.penalties.append(losses.gradient_penalty * penalty)
                step.add_term("gradient_penalty", step.penalties[-1])
            if r1:
                step.penalties.append(r1 / 2 * r1_penalty(real_scores, real))
                step.add_term("r1", step.penalties[-1])
        latest["critic_loss"] = critic_stepper.backward(
            critic_loss, len(real) if is_known else "auto"
        )
        if "generator_loss" not in latest:
            latest["generator_loss"] = losses.generator(fake_scores.detach())
        return fake

    def step_generator(source: Any, real: Tensor, latest: dict[str, Tensor]) -> Tensor:
        with _frozen(critic), critic_stepper.replicas.unsynchronised():
            with generator_stepper.forward(source, real) as step:
                step.output = fake = generate(step.inputs, step.target)
                generator_loss = losses.generator(first_item(score(step.inputs, fake)))
                if content_loss is not None:
                    content = content_weight * content_loss(fake, real)
                    step.add_term("adversarial", generator_loss)
                    step.add_term("content", content)
                    generator_loss = generator_loss + content
            weight: Any = len(real) if is_known and content_loss is None else "auto"
            latest["generator_loss"] = generator_stepper.backward(generator_loss, weight)
        return fake.detach()

    def train_step(engine: Engine, batch: Any) -> Any:
        latest = vars(engine.state).setdefault("gan_losses", {})
        if engine.state.iteration == 1:
            latest.clear()
        source, real = task.split(batch) if latent_dim else split_batch(task.prepare(batch))
        fake = step_critic(source, real, latest)
        if engine.state.iteration % critic_steps == 0:
            if latent_dim:
                noise = task.noise_for(real)
                source = (noise, source[1]) if conditional else noise
            fake = step_generator(source, real, latest)
        if output_transform is None:
            return dict(latest)
        return output_transform(source, real, fake, dict(latest))

    trainer = Engine(train_step)
    generator_stepper.attach(trainer)
    critic_stepper.attach(trainer)
    return trainer


@contextmanager
def _frozen(model: nn.Module) -> Iterator[None]:
    """Gradients flow through the model, but none are computed for it."""
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    for parameter in trainable:
        parameter.requires_grad_(False)
    try:
        yield
    finally:
        for parameter in trainable:
            parameter.requires_grad_(True)
