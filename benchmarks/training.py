"""The memory that `Microbatches` saves, and what `EMA` and found weights cost.

python benchmarks/training.py
"""

import argparse
import multiprocessing
import resource
import time
from itertools import product

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from ignite.engine import Engine, Events
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

import ignite_tb_ext as tb
from speed import NoUpdate, running
from timing import in_turn, ratio, show

WAYS = {
    "the whole batch": list,
    "Microbatches(16)": lambda: [tb.Microbatches(16)],  # which turns the cache on by itself
}


def simclr(embeddings: torch.Tensor, _: object) -> torch.Tensor:
    one, other = F.normalize(embeddings, dim=2).unbind(1)
    return F.cross_entropy(one @ other.T / 0.1, torch.arange(len(one)))


def one_step(way: str) -> tuple[float, float, np.ndarray]:
    """In a process of its own: the growth of its peak memory in MiB, its time, and the gradient."""
    torch.set_num_threads(1)
    torch.manual_seed(0)
    model = torchvision.models.resnet18(num_classes=128, norm_layer=lambda n: nn.GroupNorm(8, n))
    pairs = torch.randn(256, 1, 3, 64, 64) + 0.5 * torch.randn(256, 2, 3, 64, 64)

    def both_views(model: nn.Module, x: torch.Tensor) -> torch.Tensor:
        return model(x.flatten(0, 1)).unflatten(0, (len(x), 2))

    optimizer = torch.optim.SGD(model.parameters(), 0)
    trainer = tb.create_trainer(model, optimizer, simclr, model_fn=both_views)
    for handler in WAYS[way]():
        handler.attach(trainer)
    trainer.run([(pairs[:2], None)])  # so that gradients and kernels have their memory
    before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    seconds = trainer.run([(pairs, None)]).times["COMPLETED"]
    grown = (resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) / 1024
    return grown, seconds, torch.cat([p.grad.flatten() for p in model.parameters()]).numpy()


def memory(rounds: int) -> None:
    """One SimCLR step of ResNet-18 with GroupNorm, on 256 pairs of 64×64 pictures"""
    with multiprocessing.get_context("spawn").Pool(1, maxtasksperchild=1) as pool:
        results = dict(zip(WAYS, pool.map(one_step, WAYS, chunksize=1), strict=True))
    most, fastest, exact = results["the whole batch"]
    for way, (grown, seconds, gradient) in results.items():
        error = np.linalg.norm(gradient - exact) / np.linalg.norm(exact)
        print(
            f"  {way}: {grown:.0f} MiB ({grown / most:.2f}×), {seconds / fastest:.2f}× the time, "
            f"gradient off by {error:.1e}"
        )


def ema(rounds: int) -> None:
    """20 updates of the average of ResNet-50"""
    model = torchvision.models.resnet50()
    optimizer = NoUpdate(model.parameters(), {})
    engine, average = Engine(lambda *_: optimizer.step()), tb.EMA()
    tb.StepEventsAdapter(model, optimizer).attach(engine)
    average.attach(engine)
    torchs = AveragedModel(model, multi_avg_fn=get_ema_multi_avg_fn(0.999))
    peer = Engine(lambda *_: torchs.update_parameters(model))
    # A new run would start a new average, and a run's end would refit its batch norm.
    engine.on(Events.EPOCH_COMPLETED(every=20))(lambda: engine.terminate(skip_completed=True))

    def ours() -> None:
        engine.run([None], max_epochs=10**6)

    show(results := in_turn({"EMA": ours, "swa_utils": running(peer, [None] * 20)}, rounds))
    print("  against torch's AveragedModel:", ratio(*results.values(), "wall"))


def weights(rounds: int) -> None:
    """500 iterations of a tiny tagger under GradientAccumulation(4), with a loss of the user's"""
    data = [(torch.randn(8, 16, 32), torch.randint(-1, 10, (8, 16))) for _ in range(500)]

    def loss_fn(logits: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits.flatten(0, 1), y.flatten(), ignore_index=-1)

    rivals = {}
    for name, given in (("found", None), ("batch_weight", lambda x, y: (y != -1).sum())):
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        trainer = tb.create_trainer(model, optimizer, loss_fn, batch_weight=given)
        tb.GradientAccumulation(4).attach(trainer)
        rivals[name] = running(trainer, data)
    show(results := in_turn(rivals, rounds))
    print("  found, against given:", ratio(*results.values(), "wall"))


def check(rounds: int) -> None:
    """1,000 iterations of a small GPT-2 on padded text, under GradientAccumulation(4)"""
    from transformers import GPT2Config, GPT2LMHeadModel

    def batch(size: int) -> dict[str, torch.Tensor]:
        ids, is_real = (
            torch.randint(1000, (size, 64)),
            torch.arange(64) < torch.randint(8, 65, (size, 1)),
        )
        return {
            "input_ids": ids,
            "attention_mask": is_real.long(),
            "labels": ids.where(is_real, -100),
        }

    def shifted(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
        return F.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())

    for size, loss_fn in product((2, 16), (None, shifted)):
        torch.manual_seed(0)
        model = GPT2LMHeadModel(
            GPT2Config(vocab_size=1000, n_positions=64, n_embd=128, n_layer=2, n_head=4)
        )
        trainer = tb.create_trainer(model, torch.optim.AdamW(model.parameters()), loss_fn)
        tb.GradientAccumulation(4).attach(trainer)
        model(**batch(size)).loss.backward()  # warms up
        ends = [time.perf_counter()]
        trainer.on(tb.StepEvents.UPDATE_COMPLETED)(
            lambda _, ends=ends: ends.append(time.perf_counter())
        )
        data = [batch(size) for _ in range(1000)]
        ends[0] = time.perf_counter()
        trainer.run(data)
        windows = np.diff(ends)
        extra = windows[[0, 8, 64]].sum() - 3 * np.median(windows)
        home = "a loss_fn" if loss_fn else "the model's loss"
        print(f"  batches of {size}, {home}: the checks add {extra / (windows.sum() - extra):.2%}")


def main() -> None:
    parts = {part.__name__: part for part in (memory, ema, weights, check)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--part", choices=parts, help="by default all")
    parser.add_argument("--rounds", type=int, default=15)
    arguments = parser.parse_args()
    torch.set_num_threads(1)
    for part in [parts[arguments.part]] if arguments.part else parts.values():
        print(f"\n{part.__doc__}")
        part(arguments.rounds)


if __name__ == "__main__":
    main()
