"""Time and peak memory of interpreting a million samples of 1,000 classes. Linux only.

The evaluator hands out prepared batches, so that all the work is the interpretation's.
"""

import argparse
import resource
import time

import torch
from ignite.engine import Engine

from ignite_tb_ext.analysis import ClassificationInterpretation, MultiLabelInterpretation

CLASSES, BATCH = 1000, 250


def peak_megabytes():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024 / 1e6


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--samples", type=int, default=1_000_000)
    parser.add_argument("--side", type=int, default=224, help="of the RGB input images")
    parser.add_argument("--multi-label", action="store_true")
    args = parser.parse_args()
    torch.set_num_threads(1)
    torch.manual_seed(0)

    # Overlapping windows of one long table, so that no batch repeats another.
    steps = args.samples // BATCH
    scores = torch.randn(steps * 251 + BATCH * CLASSES).sub_(3)
    images = torch.rand(BATCH, 3, args.side, args.side)

    def batches():
        for step in range(steps):
            logits = scores[step * 251 :][: BATCH * CLASSES].view(BATCH, CLASSES)
            labels = torch.randint(CLASSES, (BATCH, 3))
            hot = torch.zeros_like(logits).scatter_(1, labels, 1) if args.multi_label else None
            yield images, logits, labels[:, 0] if hot is None else hot

    kind = MultiLabelInterpretation if args.multi_label else ClassificationInterpretation
    evaluator, interpretation = Engine(lambda engine, batch: batch[1:]), kind(range(CLASSES))
    interpretation.attach(evaluator)
    memory, start = peak_megabytes(), time.process_time()
    evaluator.run(batches())
    interpretation.top_losses(10)
    interpretation.confusion_matrix()
    interpretation.most_confused(500 if args.multi_label else 5)
    seconds = time.process_time() - start
    print(f"{kind.__name__}: {seconds:.1f} s of CPU, peak {peak_megabytes() - memory:.0f} MB more")


if __name__ == "__main__":
    main()
