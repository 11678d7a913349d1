"""What the doctor adds to ResNet-18's training, in CPU time, within one run."""

from statistics import fmean, median, stdev
from time import process_time

import torch
import torchvision
from ignite.engine import Events

import ignite_tb_ext as tb

PERIOD = 25  # the doctor's default: each block holds one examination


class TimedDoctor(tb.Doctor):
    """Also adds up the time in its own callbacks, which the machine's noise hardly touches."""

    seconds = 0.0

    def listen(self, engine, event, callback, *arguments, **options):
        def timed(engine):
            start = process_time()
            callback(engine)
            self.seconds += process_time() - start

        super().listen(engine, event, timed, *arguments, **options)


def measure_cost(rounds, batch_size, side):
    """Two engines share the model and take turns, step by step, so both meet the same noise."""
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    data = [
        (torch.randn(batch_size, 3, side, side), torch.randint(10, (batch_size,)))
        for _ in range(PERIOD)
    ]
    engines = [tb.create_trainer(model, optimizer, torch.nn.CrossEntropyLoss()) for _ in range(2)]
    doctor = TimedDoctor()
    doctor.attach(engines[1])
    for engine in engines:
        engine.add_event_handler(Events.ITERATION_COMPLETED, engine.interrupt)

    def step(engine):
        start = process_time()
        engine.run(data, max_epochs=rounds + 1)
        return process_time() - start

    shares, own = [], []
    for index in range(rounds + 1):
        seconds, doctor.seconds = [0.0, 0.0], 0.0
        for turn in range(PERIOD):
            for which in (0, 1) if turn % 2 else (1, 0):
                seconds[which] += step(engines[which])
        if index:  # the first warms up
            shares.append(100 * (seconds[1] / seconds[0] - 1))
            own.append(100 * doctor.seconds / seconds[0])
            print(f"{1e3 * seconds[0] / PERIOD:.0f} ms a step; with the doctor {shares[-1]:+.2f}%")
    for engine in engines:
        step(engine)  # ends its run
    error = stdev(shares) / len(shares) ** 0.5 if len(shares) > 1 else float("nan")
    print(
        f"ResNet-18, {batch_size}×3×{side}×{side}, one thread: {fmean(shares):+.2f}% ± {error:.2f} "
        f"(standard error; from {min(shares):+.2f} to {max(shares):+.2f} over {rounds} rounds).\n"
        f"In its callbacks, which leaves out the activation hooks: {median(own):.2f}%."
    )
