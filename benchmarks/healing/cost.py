"""What both handlers add to ResNet-18's training, in CPU time, within one run."""

from statistics import stdev
from time import process_time

import torch
import torchvision
from ignite.engine import Events

import ignite_tb_ext as tb

from .runs import quietly


def add_arguments(parser):
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--side", type=int, default=32, help="of the images")


def main(args):
    """Two engines take turns, step by step. Both have AutoResume, with no checkpoint due."""
    torch.set_num_threads(1)
    data = [(torch.randn(32, 3, args.side, args.side), torch.randint(10, (32,)))] * args.steps
    seconds = [[], []]
    with quietly() as folder:
        engines = [trainer(folder / name) for name in ("plain", "protected")]
        tb.SkipSpikes().attach(engines[1])
        tb.Recover().attach(engines[1])
        for turn in range(args.steps):
            for which in (0, 1) if turn % 2 else (1, 0):
                start = process_time()
                engines[which].run(data, max_epochs=1)
                seconds[which].append(process_time() - start)
        for engine in engines:
            engine.run(data, max_epochs=1)  # to its end
    plain, protected = (sum(own) for own in seconds)
    error = stdev(b - a for a, b in zip(*seconds, strict=True)) * args.steps**0.5 / plain
    print(
        f"ResNet-18, 32×3×{args.side}×{args.side}, one thread, "
        f"{1e3 * plain / args.steps:.0f} ms a step: "
        f"{protected / plain - 1:+.2%} ± {error:.2%} (standard error)"
    )


def trainer(folder):
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-4, momentum=0.9)
    engine = tb.create_trainer(model, optimizer, torch.nn.CrossEntropyLoss())
    tb.AutoResume(folder, every=10**6).attach(engine)
    engine.add_event_handler(Events.ITERATION_COMPLETED, engine.interrupt)
    return engine
