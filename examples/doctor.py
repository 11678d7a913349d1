"""The doctor at work: one healthy run of a small classifier, and then five with a mistake each.

python examples/doctor.py
"""

import warnings
from collections import OrderedDict

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from data import load_data
from ignite_tb_ext import ActivationStats, Doctor, TensorBoardSink, UpdateRatios, create_trainer
from launch import argument_parser, device, launched, say, seed_ranks


def train(model, optimizer, dataset, args, sink):
    trainer = create_trainer(model, optimizer, nn.CrossEntropyLoss(), device())
    doctor = Doctor(sink, stop_on={"non_finite", "diverging"})
    doctor.attach(trainer)
    ActivationStats(sink, every=25).attach(trainer)  # the same signals, as charts
    UpdateRatios(sink, every=25).attach(trainer)
    trainer.run(DataLoader(dataset, args.batch_size, shuffle=True), max_epochs=args.epochs)
    return doctor


def healthy(model, optimizer, images):
    pass


def missing_pixel(model, optimizer, images):
    images[7, 0, 3, 3] = torch.nan


def learning_rate_too_high(model, optimizer, images):
    optimizer.param_groups[0]["lr"] = 20.0


def learning_rate_too_low(model, optimizer, images):
    optimizer.param_groups[0]["lr"] = 1e-6


def pixels_not_normalised(model, optimizer, images):
    images.add_(1).mul_(127.5)


def head_replaced_after_the_optimizer_was_made(model, optimizer, images):
    model.head = nn.Linear(model.head.in_features, model.head.out_features, device=device())


RUNS = (
    healthy,
    missing_pixel,
    learning_rate_too_high,
    learning_rate_too_low,
    pixels_not_normalised,
    head_replaced_after_the_optimizer_was_made,
)


def main():
    args = argument_parser(__doc__, epochs=5, batch_size=32).parse_args()
    data = load_data(args.data)
    warnings.filterwarnings("ignore", "Doctor: ")  # the findings are printed below
    with launched("doctor", args):
        for mistake in RUNS:
            seed_ranks(args.seed)
            images, labels = (each[:2000].clone() for each in data.train.tensors)
            layers = OrderedDict(
                flatten=nn.Flatten(),
                hidden=nn.Linear(images[0].numel(), 64),
                tanh=nn.Tanh(),
                head=nn.Linear(64, len(data.classes)),
            )
            model = nn.Sequential(layers).to(device())
            optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
            mistake(model, optimizer, images)
            with TensorBoardSink(args.log_dir / mistake.__name__) as sink:
                doctor = train(model, optimizer, TensorDataset(images, labels), args, sink)
            say(f"\n{mistake.__name__}:")
            say("\n".join(f"  {finding}" for finding in doctor.findings) or "  No findings.")


if __name__ == "__main__":
    main()
