"""The doctor at work: a healthy run of a small classifier, and five with a common bug each.

python examples/doctor.py

None of the bugs raises an exception. `preflight` finds each before training, and the `Doctor`
during it. Each is one comparison with `bug`.
"""

import warnings

import torch
from ignite.engine import Engine
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from data import load_data
from ignite_tb_ext import (
    ActivationStats,
    Doctor,
    TensorBoardSink,
    UpdateRatios,
    preflight,
)
from launch import argument_parser, device, launched, say, seed_ranks

BUGS = (
    "softmax_before_cross_entropy",
    "zero_grad_forgotten",
    "batch_first_forgotten",
    "sorted_and_not_shuffled",
    "epoch_scheduler_stepped_each_batch",
)


class RowReader(nn.Module):
    """Reads a picture row by row."""

    def __init__(self, width, classes, bug):
        super().__init__()
        self.bug = bug
        self.rnn = nn.GRU(width, 48, batch_first=bug != "batch_first_forgotten")
        self.tanh = nn.Tanh()
        self.head = nn.Linear(48, classes)

    def forward(self, images):
        states, _ = self.rnn(images.mean(1))
        logits = self.head(self.tanh(states[:, -1]))
        if self.bug == "softmax_before_cross_entropy":
            return logits.softmax(1)
        return logits


def build(images, labels, classes, batch_size, bug):
    """An ordinary Ignite trainer with a hand-written step, and its loader."""
    model = RowReader(images.shape[-1], classes, bug).to(device())
    optimizer = torch.optim.Adam(model.parameters(), lr=0.01)
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, step_size=2, gamma=0.5)

    def step(engine, batch):
        x, y = (part.to(device()) for part in batch)
        if bug != "zero_grad_forgotten":
            optimizer.zero_grad()
        loss = nn.functional.cross_entropy(model(x), y)
        loss.backward()
        optimizer.step()
        ends_epoch = engine.state.iteration % engine.state.epoch_length == 0
        if ends_epoch or bug == "epoch_scheduler_stepped_each_batch":
            scheduler.step()
        return loss.detach()

    trainer = Engine(step)
    order = labels.argsort()  # as a folder of pictures lists them
    dataset = TensorDataset(images[order], labels[order])
    return trainer, DataLoader(dataset, batch_size, shuffle=bug != "sorted_and_not_shuffled")


def main():
    args = argument_parser(__doc__, epochs=3, batch_size=32).parse_args()
    data = load_data(args.data)
    images, labels = (tensor[:2000] for tensor in data.train.tensors)
    warnings.filterwarnings("ignore", "Doctor: ")  # the findings are printed below
    with launched("doctor", args):
        for bug in ("healthy", *BUGS):
            seed_ranks(args.seed)
            trainer, loader = build(images, labels, len(data.classes), args.batch_size, bug)
            before = preflight(trainer, loader, verbose=False)
            with TensorBoardSink(args.log_dir / bug) as sink:
                doctor = Doctor(sink, stop_on={"non_finite", "diverging"})
                doctor.attach(trainer)
                ActivationStats(sink, every=25).attach(trainer)  # some of its signals, as charts
                UpdateRatios(sink, every=25).attach(trainer)
                trainer.run(loader, max_epochs=args.epochs)
            say(f"\n{bug}:\n  preflight: {', '.join(f.code for f in before) or 'no findings'}")
            say("\n".join(f"  {finding}" for finding in doctor.findings) or "  No findings.")


if __name__ == "__main__":
    main()
