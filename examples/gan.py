"""Train a class-conditional DCGAN, and watch it in TensorBoard.

python examples/gan.py
python examples/gan.py --data fashion-mnist --loss hinge
torchrun --nproc-per-node 2 examples/gan.py
"""

import math

import ignite.distributed as idist
import torch
from ignite.engine import Events
from torch import nn
from torch.nn.utils.parametrizations import spectral_norm
from torch.utils.data import TensorDataset
from torchvision.io import write_png

import ignite_tb_ext as tb
import launch
from data import MEAN, STD, load_data
from judge import sample_metrics

LATENT_DIM = 32
DEFAULT_ITERATIONS = 2200


class Generator(nn.Module):
    """From Gaussian noise and a label to an image of `shape`, with pixels from −1 to 1."""

    def __init__(self, shape, classes, width=24):
        super().__init__()
        channels, side, _ = shape
        self.embed = nn.Embedding(classes, LATENT_DIM)
        self.project = nn.Sequential(
            nn.Linear(2 * LATENT_DIM, 2 * width * (side // 4) ** 2, bias=False),
            nn.Unflatten(1, (2 * width, side // 4, side // 4)),
            nn.BatchNorm2d(2 * width),
            nn.ReLU(),
        )
        self.enlarge = nn.Sequential(
            nn.ConvTranspose2d(2 * width, width, 4, stride=2, padding=1, bias=False),
            nn.BatchNorm2d(width),
            nn.ReLU(),
            nn.ConvTranspose2d(width, channels, 4, stride=2, padding=1),
            nn.Tanh(),
        )

    def forward(self, noise, labels):
        return self.enlarge(self.project(torch.cat([noise, self.embed(labels)], dim=1)))


class Critic(nn.Module):
    """From an image and its label to one logit: is this a real image of that class?"""

    def __init__(self, shape, classes, width=24):
        super().__init__()
        channels, side, _ = shape
        self.shrink = nn.Sequential(
            spectral_norm(nn.Conv2d(channels, width, 4, stride=2, padding=1)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Conv2d(width, 2 * width, 4, stride=2, padding=1)),
            nn.LeakyReLU(0.2),
            nn.Flatten(),
        )
        self.score = nn.Sequential(
            spectral_norm(nn.Linear(2 * width * (side // 4) ** 2, 128)),
            nn.LeakyReLU(0.2),
            spectral_norm(nn.Linear(128, classes)),
        )

    def forward(self, images, labels):
        return self.score(self.shrink(images)).gather(1, labels[:, None])


def main(args):
    data, device = load_data(args.data), launch.device()
    if data.shape[-1] <= 16:
        torch.set_num_threads(1)  # on images this small, more threads only wait for each other
    loader = launch.training_loader(data.train, args.batch_size, args.seed)
    epochs = args.epochs or math.ceil(DEFAULT_ITERATIONS / len(loader))
    classes = len(data.classes)  # unlabelled pictures are one class

    generator, critic = Generator(data.shape, classes), Critic(data.shape, classes)
    trainer = tb.create_gan_trainer(
        launch.replicated(generator),
        launch.replicated(critic),
        torch.optim.Adam(generator.parameters(), lr=1e-3, betas=(0.5, 0.99)),
        torch.optim.Adam(critic.parameters(), lr=2e-3, betas=(0.5, 0.99)),
        device,
        latent_dim=LATENT_DIM,
        loss=args.loss,
        conditional=True,
    )
    ema = tb.EMA(0.99, warmup=True)  # the two networks circle each other; the average settles
    ema.attach(trainer)
    tb.AutoResume(args.log_dir / "checkpoints", every=250).attach(trainer)

    # The same noise throughout, so that only the generator changes from one look to the next.
    real, labels = data.train[torch.arange(1000) % len(data.train)]
    noise = fixed_noise(len(real))
    evaluator = tb.create_evaluator(generator, sample_metrics(data, device), device)
    due = Events.EPOCH_COMPLETED(lambda _, epoch: (epochs - epoch) % math.ceil(epochs / 8) == 0)
    valid_loader = launch.evaluation_loader(TensorDataset(noise, labels, real))
    tb.Validate(evaluator, valid_loader).attach(trainer, event=due)

    @evaluator.on(Events.COMPLETED)
    def report():
        scores = evaluator.state.metrics
        launch.say(
            f"Epoch {trainer.state.epoch}/{epochs}: FID {scores['ema_fid']:.2f}, "
            f"{scores['ema_classes_covered']} of {classes} classes covered"
        )

    tb.Progress().attach(trainer)
    with launch.open_sinks(args.log_dir, args.wandb) as sinks:
        tb.Monitor(
            sinks,
            evaluator=evaluator,
            images=(noise, labels, real),
            view=tb.views.Image(MEAN, STD),
            histograms_every=100,
        ).attach(trainer)
        tb.Samples(sinks, lambda: sample_sheet(ema.model, classes, device)).attach(trainer)
        tb.LayerMaps(sinks, every=25).attach(trainer)
        tb.ModelGraph(sinks).attach(trainer)
        tb.RunConfig(sinks, args).attach(trainer)
        trainer.run(loader, max_epochs=epochs)

    if idist.get_rank() == 0:
        torch.save(ema.model.state_dict(), args.log_dir / "generator.pt")
        path = args.log_dir / "samples.png"
        write_png(sample_sheet(ema.model, classes, device), str(path))
        print(f"Samples: {path}")


@torch.no_grad()
def sample_sheet(generator, classes, device):
    """A picture with a row of ten samples for each class, or several rows if classes are few."""
    labels = torch.arange(classes).repeat_interleave(10 * max(10 // classes, 1))
    samples = generator(fixed_noise(len(labels)).to(device), labels.to(device))
    return tb.functional.image_grid(samples, value_range=(-1, 1), columns=10)


def fixed_noise(count):
    return torch.randn(count, LATENT_DIM, generator=torch.Generator().manual_seed(0))


if __name__ == "__main__":
    parser = launch.argument_parser(__doc__, epochs=None, batch_size=32)
    parser.add_argument(
        "--loss", choices=["non_saturating", "hinge", "wasserstein"], default="non_saturating"
    )
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases too")
    args = parser.parse_args()
    with launch.launched("gan", args):
        main(args)
