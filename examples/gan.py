"""Train a small convolutional GAN, and watch it in TensorBoard.

python examples/gan.py
python examples/gan.py --data fashion-mnist --loss hinge
torchrun --nproc-per-node 2 examples/gan.py
"""

import math

import ignite.distributed as idist
import torch
import torch.nn.functional as F
from ignite.engine import Events
from ignite.metrics import FID, Average, MetricsLambda
from torch.utils.data import TensorDataset
from torchvision.io import write_png

import launch
from data import MEAN, STD, load_data
from ignite_tb_ext import (
    AutoResume,
    ModelGraph,
    Monitor,
    OneCycle,
    RunConfig,
    Validate,
    create_evaluator,
    create_gan_trainer,
    create_trainer,
    functional,
    views,
)
from models import Critic, Generator, conv_classifier
from tracking import open_sinks

LATENT_DIM = 128
DEFAULT_ITERATIONS = 2200
JUDGE_FEATURES = 32


def main(args):
    data, device = load_data(args.data), launch.device()
    if data.shape[-1] <= 16:
        torch.set_num_threads(1)  # on images this small, more threads only wait for each other
    metrics = sample_metrics(data)

    launch.seed_ranks(args.seed)
    loader = launch.training_loader(data.train, args.batch_size, args.seed)
    epochs = args.epochs or math.ceil(DEFAULT_ITERATIONS / len(loader))
    generator, critic = Generator(data.shape, LATENT_DIM), Critic(data.shape)
    networks = [launch.replicated(generator), launch.replicated(critic)]
    optimizers = [torch.optim.Adam(net.parameters(), betas=(0.5, 0.99)) for net in networks]
    trainer = create_gan_trainer(
        *networks, *optimizers, device, latent_dim=LATENT_DIM, loss=args.loss
    )
    # At constant rates the two networks circle each other for ever. As the rates fall, they settle.
    OneCycle(1.2e-3, momentums=None, pct_start=0.05, only="generator").attach(trainer)
    OneCycle(4e-3, momentums=None, pct_start=0.05, only="critic").attach(trainer)

    # The same noise throughout, so that only the generator changes from one look to the next.
    real = data.train[torch.arange(1000) % len(data.train)][0]
    noise = torch.randn(len(real), LATENT_DIM, generator=torch.Generator().manual_seed(0))
    evaluator = create_evaluator(generator, metrics, device)
    pairs = launch.evaluation_loader(TensorDataset(noise, real))
    due = Events.EPOCH_COMPLETED(lambda _, epoch: (epochs - epoch) % math.ceil(epochs / 8) == 0)
    Validate(evaluator, pairs).attach(trainer, event=due)

    @evaluator.on(Events.COMPLETED)
    def report():
        scores = evaluator.state.metrics
        launch.say(
            f"Epoch {trainer.state.epoch}/{epochs}: FID {scores['fid']:.2f}, "
            f"{scores['classes_covered']} of {len(data.classes)} classes covered"
        )

    AutoResume(args.log_dir / "checkpoints", every=250).attach(trainer)
    launch.show_progress(trainer)
    with open_sinks(args.log_dir, args.wandb) as sinks:
        Monitor(
            sinks,
            evaluator=evaluator,
            images=(noise, real),
            view=views.Image(MEAN, STD),
            histograms_every=100,
        ).attach(trainer)
        ModelGraph(sinks).attach(trainer)
        RunConfig(sinks, args).attach(trainer)
        trainer.run(loader, max_epochs=epochs)

    if idist.get_rank() == 0:
        with torch.no_grad():
            samples = generator.eval()(noise[:100].to(device))
        sheet = args.log_dir / "samples.png"
        write_png(functional.image_grid(samples, value_range=(-1, 1)), str(sheet))
        print(f"Samples: {sheet}")


def sample_metrics(data):
    """Metrics of `(generated, real)`, as judged by a small classifier that is trained here."""
    launch.seed_ranks(0)  # one judge for all seeds, so that their scores can be compared
    device, classes = launch.device(), len(data.classes)
    judge = conv_classifier(data.shape, classes, width=16, features=JUDGE_FEATURES)
    replica = launch.replicated(judge)
    trainer = create_trainer(
        replica, torch.optim.Adam(judge.parameters(), 3e-3), F.cross_entropy, device
    )
    trainer.run(launch.training_loader(data.train, 32, seed=0), max_epochs=1, epoch_length=400)
    judge.eval()

    def recognised(output):
        return (judge(output[0]).softmax(1) > 0.9).float()

    # A class is covered if the judge is sure of it in a fifth of the samples that it is due.
    shares = Average(recognised)
    due = data.train.tensors[1].bincount(minlength=classes) / len(data.train)
    return {
        "fid": FID(JUDGE_FEATURES, judge[:-3], device=device),
        "class_share": shares,
        "classes_covered": MetricsLambda(lambda share: int((share > due / 5).sum()), shares),
    }


if __name__ == "__main__":
    parser = launch.argument_parser(__doc__, epochs=None, batch_size=32)
    parser.add_argument(
        "--loss", choices=["non_saturating", "hinge", "wasserstein"], default="non_saturating"
    )
    parser.add_argument("--wandb", action="store_true", help="log to Weights & Biases too")
    args = parser.parse_args()
    with launch.launched("gan", args):
        main(args)
