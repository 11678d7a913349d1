"""This library against its peers, in one run: `python benchmarks/speed.py`.

Needs `pip install ".[benchmark]"`. Torch runs on one thread, and the worker on another. With
`--device cuda` the models are on the GPU, and the parts are those that matter there.
"""

import argparse
import logging
import os
import statistics
import tempfile
import tracemalloc
import warnings
from collections.abc import Callable
from pathlib import Path

import tensorboardX
import torch
import torch.nn.functional as F
import torchvision
from ignite.engine import Engine, Events, create_supervised_trainer
from ignite.handlers.tensorboard_logger import (
    GradsScalarHandler,
    TensorboardLogger,
    WeightsHistHandler,
)
from torch import nn

import ignite_tb_ext as tb
from timing import Rival, in_turn, median, ratio, show, wait_for_device


def histograms(folder: Path, rounds: int, device: str) -> None:
    """Weight histograms of ResNet-50"""
    import wandb

    model = torchvision.models.resnet50().to(device)
    writer = tensorboardX.SummaryWriter(str(folder / "tensorboardX"))

    def add_histogram() -> None:
        for name, parameter in model.named_parameters():
            writer.add_histogram(name, parameter.detach(), 1)

    watched = Weights(model.parameters())
    with wandb.init(dir=folder, mode="offline", settings={"silent": True}) as run:
        run.watch(watched, log="parameters", log_freq=1)
        peers = {
            "Ignite's WeightsHistHandler": with_ignite(folder, WeightsHistHandler(model)),
            "tensorboardX's add_histogram": add_histogram,
            "wandb.watch": lambda: (watched(), run.log({}))[1],
        }
        ours = observing(folder, tb.WeightHistograms, model)
        results = in_turn({"ours": ours, **peers, "one memory copy": copying(model)}, rounds)
    writer.close()

    show(results)
    fastest = min(peers, key=lambda name: median(results[name], "cpu"))
    ours, ignites = results["ours"], results["Ignite's WeightsHistHandler"]
    print("  held up, less than with Ignite's handler:", ratio(ignites, ours, "held"))
    print("  held up, in memory copies:", ratio(ours, results["one memory copy"], "held"))
    print(f"  CPU time, less than {fastest}:", ratio(results[fastest], ours, "cpu"))


def gradients(folder: Path, rounds: int, device: str) -> None:
    """Gradient statistics of ResNet-50"""
    model = torchvision.models.resnet50().to(device)
    images, labels = torch.randn(4, 3, 128, 128, device=device), torch.arange(4, device=device)
    F.cross_entropy(model(images), labels).backward()

    def in_plain_torch() -> None:
        each = [parameter.grad for parameter in model.parameters()]
        norms = [gradient.norm().item() for gradient in each]
        statistics.fmean(norms), statistics.median(norms), max(norms), min(norms)
        sum((gradient == 0).sum().item() for gradient in each)
        statistics.fmean(gradient.mean().item() for gradient in each)
        statistics.median(gradient.median().item() for gradient in each)
        max(gradient.max().item() for gradient in each)
        min(gradient.min().item() for gradient in each)

    rivals = {
        "ours": observing(folder, tb.GradientStats, model),
        "nine statistics in plain torch": in_plain_torch,
        "Ignite's GradsScalarHandler (norms)": with_ignite(folder, GradsScalarHandler(model)),
        "one memory copy": copying(model),
    }
    show(results := in_turn(rivals, rounds))
    ours, plain = results["ours"], results["nine statistics in plain torch"]
    print("  CPU time, less than plain torch:", ratio(plain, ours, "cpu"))
    print("  held up, in memory copies:", ratio(ours, results["one memory copy"], "held"))


def mlp(folder: Path, rounds: int, device: str, iterations: int = 1000) -> None:
    """1,000 iterations of a tiny MLP (32-64-10, batch 32, SGD)"""
    import pytorch_lightning as lightning

    logging.getLogger("pytorch_lightning").setLevel(logging.ERROR)
    data = [(x, x[:, :10].argmax(1)) for x in torch.randn(1000, 32, 32)]
    epochs = iterations // len(data)

    def build() -> tuple[nn.Module, torch.optim.Optimizer]:
        model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 10))
        return model, torch.optim.SGD(model.parameters(), lr=0.01)

    def bare_loop() -> None:
        model, optimizer = build()
        for x, y in data:
            optimizer.zero_grad()
            F.cross_entropy(model(x), y).backward()
            optimizer.step()

    class Module(lightning.LightningModule):
        def __init__(self) -> None:
            super().__init__()
            self.model, self.optimizer = build()

        def training_step(self, batch):
            return F.cross_entropy(self.model(batch[0]), batch[1])

        def configure_optimizers(self):
            return self.optimizer

    def with_lightning() -> None:
        off = ("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary")
        trainer = lightning.Trainer(accelerator="cpu", max_epochs=1, **dict.fromkeys(off, False))
        trainer.fit(Module(), iter(data))

    monitored = tb.create_trainer(*build(), F.cross_entropy)
    tb.Monitor(tb.TensorBoardSink(folder)).attach(monitored)

    def as_in_the_readme() -> None:
        trainer, own = (
            tb.create_trainer(*build(), F.cross_entropy),
            Path(tempfile.mkdtemp(dir=folder)),
        )
        with tb.TensorBoardSink(own) as sink:
            for handler in (tb.Monitor(sink), tb.Doctor(sink), tb.AutoResume(own / "checkpoints")):
                handler.attach(trainer)
            trainer.run(data, epochs)

    def with_ignite_alone() -> None:
        create_supervised_trainer(*build(), F.cross_entropy).run(data, epochs)

    rivals = {
        "create_trainer and Monitor": running(monitored, data),
        "with Monitor, Doctor and AutoResume": as_in_the_readme,
        "create_trainer": running(tb.create_trainer(*build(), F.cross_entropy), data),
        "Ignite, no logging": with_ignite_alone,
        "bare loop": bare_loop,
        "Lightning, no logging": with_lightning,
    }
    if epochs > 1:
        rivals = {n: r for n, r in rivals.items() if r in (as_in_the_readme, with_ignite_alone)}
    show(results := in_turn(rivals, rounds))
    for name in (name for name in results if name != "Ignite, no logging"):
        print(
            f"  {name}, against Ignite:",
            ratio(results[name], results["Ignite, no logging"], "wall"),
        )


def long_mlp(folder: Path, rounds: int, device: str) -> None:
    """10,000 iterations of that MLP"""
    mlp(folder, rounds, device, 10_000)


def resnet(folder: Path, rounds: int, device: str) -> None:
    """20 iterations of ResNet-18 (batch 16 of 32×32), histograms and statistics every 5th"""
    data = [(torch.randn(16, 3, 32, 32), torch.randint(10, (16,))) for _ in range(20)]
    model = torchvision.models.resnet18(num_classes=10)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9)
    fifth = Events.ITERATION_COMPLETED(every=5)

    ours, sink = tb.create_trainer(model, optimizer, F.cross_entropy), tb.TensorBoardSink(folder)
    tb.WeightHistograms(sink, every=5).attach(ours)
    tb.GradientStats(sink, every=5).attach(ours)
    ignites = create_supervised_trainer(model, optimizer, F.cross_entropy)
    with TensorboardLogger(str(folder / "ignite")) as logger:
        logger.attach(ignites, WeightsHistHandler(model), fifth)
        logger.attach(ignites, GradsScalarHandler(model), fifth)
        plain = create_supervised_trainer(model, optimizer, F.cross_entropy)
        engines = {"ours": ours, "Ignite's handlers": ignites, "no logging": plain}
        results = in_turn({name: running(each, data) for name, each in engines.items()}, rounds)
    show(results)
    for name in ("ours", "Ignite's handlers"):
        print(f"  {name}, against no logging:", ratio(results[name], results["no logging"], "wall"))


def monitor(folder: Path, rounds: int, device: str) -> None:
    """Handlers at their defaults, in rounds of 100 iterations: bf16 autocast and fused AdamW"""
    for title, build in {"ResNet-50, batch 128": resnet50, "GPT-2, batch 8×1024": gpt2}.items():
        model, data, transform = build(device)
        optimizer, rivals = torch.optim.AdamW(model.parameters(), 1e-5, fused=True), {}
        watchers = {"Monitor": [tb.Monitor], "with Doctor": [tb.Monitor, tb.Doctor], "unlogged": []}
        for name, kinds in watchers.items():
            trainer = tb.create_trainer(
                model, optimizer, F.cross_entropy, model_transform=transform
            )
            tb.MixedPrecision(dtype=torch.bfloat16).attach(trainer)
            sink = tb.TensorBoardSink(folder / title / name)
            for kind in kinds:
                kind(sink).attach(trainer)
            rivals[name] = going_on(trainer, data)
        # Whole periods of the histograms, so the sums are compared and not the medians.
        show(results := in_turn(rivals, 5 * max(rounds // 5, 1)))
        plain = results.pop("unlogged")
        for name, own in results.items():
            in_all = sum(times.wall for times in own) / sum(times.wall for times in plain)
            print(f"  {title}, {name}: {in_all:.4f}× in all; by round", ratio(own, plain, "wall"))


def resnet50(device: str) -> tuple[nn.Module, list, Callable]:
    """The model, 100 batches that it can learn from, and the way from its output to the logits."""
    layout = {"device": device, "memory_format": torch.channels_last}
    colors, labels = torch.randn(10, 3, 1, 1).to(device), torch.randint(10, (100, 128)).to(device)
    noise = (torch.randn(128, 3, 224, 224, device=device) for _ in labels)
    data = [((x + colors[y]).to(**layout), y) for x, y in zip(noise, labels, strict=True)]
    return torchvision.models.resnet50().to(**layout), data, lambda output: output


def gpt2(device: str) -> tuple[nn.Module, list, Callable]:
    """As `resnet50`. The text counts upwards in steps of one to three."""
    import transformers

    model = transformers.GPT2LMHeadModel(transformers.GPT2Config(use_cache=False)).to(device)
    text = torch.randint(1, 4, (100, 8, 1025), device=device).cumsum(2) % 1000
    data = [(tokens[:, :-1], tokens[:, 1:].flatten()) for tokens in text]
    return model, data, lambda output: output.logits.flatten(0, 1)


def memory(folder: Path, rounds: int, device: str) -> None:
    """The GPU memory that one observation takes, beyond the weights and their gradients"""
    for rows in (50_257, 502_570):
        model = Weights([torch.randn(rows, 1024, device=device)])
        model[0].grad = torch.randn_like(model[0])
        rivals = {
            "WeightHistograms": observing(folder, tb.WeightHistograms, model),
            "GradientStats": observing(folder, tb.GradientStats, model),
            "torch's median": model[0].grad.median,
        }
        for name, rival in rivals.items():
            torch.cuda.reset_peak_memory_stats()
            before = torch.cuda.memory_allocated()
            rival()
            scratch = (torch.cuda.max_memory_allocated() - before) / 2**20
            print(f"  one tensor of {model[0].nbytes / 2**20:.0f} MiB, {name}: {scratch:.0f} MiB")


def guard(folder: Path, rounds: int, device: str) -> None:
    """The guard around a user's observer, 20 calls on ResNet-50"""
    model, nothing = torchvision.models.resnet50(), torch.zeros(1)

    def rival(observe) -> Rival:
        engine = Engine(lambda engine, batch: None)
        tb.StepEventsAdapter(model, NoUpdate(model.parameters(), {})).attach(engine)
        type("Own", (tb.Observer,), {"observe": observe})(tb.MemorySink(), every=1).attach(engine)
        return running(engine, [None] * 20)

    rivals = {
        "an observer that calls no module": rival(lambda self, engine: None),
        "one that calls a layer of the model": rival(lambda self, engine: model.relu(nothing)),
        "one that is side_effect_free": rival(tb.side_effect_free(lambda self, engine: None)),
    }
    show(results := in_turn(rivals, rounds))
    idle, calling, _ = results.values()
    print("  calling a module, against calling none:", ratio(calling, idle, "wall"))


def scaling(folder: Path, rounds: int, device: str) -> None:
    """Growth with ten times the parameters, and ten times the tensors"""
    pairs = {"25 M to 250 M parameters": (25, 1_000_000), "500 to 5,000 tensors": (500, 1000)}
    for title, (count, size) in pairs.items():
        models = [Weights(torch.randn(size) for _ in range(n)) for n in (count, 10 * count)]
        for parameter in (each for model in models for each in model.parameters()):
            parameter.grad = parameter.detach()
        for kind in (tb.WeightHistograms, tb.GradientStats):
            rivals = [observing(folder, kind, model) for model in models]
            small, large = in_turn(dict(enumerate(rivals)), min(rounds, 3)).values()
            memory = " to ".join(f"{peak_megabytes(rival):.0f}" for rival in rivals)
            print(f"  {title}, {kind.__name__}: CPU {ratio(large, small, 'cpu')}, peak {memory} MB")


class Weights(nn.ParameterList):
    """Parameters with a forward pass that costs nothing, for `wandb.watch` to hook."""

    __call__ = nn.Module.__call__

    def forward(self) -> None:
        pass


class NoUpdate(torch.optim.Optimizer):
    def step(self, closure=None) -> None:
        pass


def observing(folder: Path, kind: type, model: nn.Module) -> Rival:
    """One iteration that does nothing but be observed."""
    optimizer = NoUpdate(model.parameters(), {})
    engine = Engine(lambda engine, batch: optimizer.step())
    tb.StepEventsAdapter(model, optimizer).attach(engine)
    kind(tb.TensorBoardSink(folder), every=1).attach(engine)
    engine.on(Events.EPOCH_COMPLETED)(lambda: setattr(engine.state, "output", wait_for_device()))
    return lambda: engine.run([None]).output


def with_ignite(folder: Path, handler: object) -> Rival:
    engine = Engine(lambda engine, batch: None)
    TensorboardLogger(str(folder / "ignite")).attach(engine, handler, Events.ITERATION_COMPLETED)
    return running(engine, [None])


def running(engine: Engine, data: list) -> Rival:
    def run() -> None:
        engine.run(data)

    return run


def going_on(engine: Engine, data: list) -> Rival:
    """Each call is one more epoch of the same run."""

    def run() -> None:
        engine.run(data, max_epochs=engine.state.epoch + 1)

    return run


def copying(model: nn.Module) -> Rival:
    pairs = [(torch.empty_like(each), each.detach()) for each in model.parameters()]

    def copy() -> None:
        for buffer, parameter in pairs:
            buffer.copy_(parameter)

    return copy


def peak_megabytes(rival: Rival) -> float:
    """Of numpy's and Python's memory, which is where snapshots and binning live."""
    tb.MemorySink().close()  # frees the buffers that are kept for the next snapshot
    tracemalloc.start()
    rival()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return peak / 2**20


def main() -> None:
    by_device = {
        "cpu": (histograms, gradients, mlp, long_mlp, resnet, guard, scaling),
        "cuda": (histograms, gradients, memory, monitor),
    }
    parser = argparse.ArgumentParser(description=__doc__)
    listed = "; ".join(
        f"on {d}: {', '.join(p.__name__ for p in own)}" for d, own in by_device.items()
    )
    parser.add_argument("parts", nargs="*", help=f"by default all ({listed})")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--device", choices=by_device, default="cpu")
    arguments = parser.parse_args()
    parts = {part.__name__: part for part in by_device[arguments.device]}
    if arguments.device == "cuda" and not torch.cuda.is_available():
        parser.error("--device cuda needs a GPU, and torch finds none")
    if unknown := set(arguments.parts) - parts.keys():
        parser.error(f"unknown part {min(unknown)!r}")

    os.environ.setdefault("WANDB_ERROR_REPORTING", "false")
    warnings.filterwarnings("ignore", "Logging is holding")
    torch.set_num_threads(1)
    machine = (
        f"{os.cpu_count()} cores" if arguments.device == "cpu" else torch.cuda.get_device_name()
    )
    print(f"torch {torch.__version__}, {machine}. Medians, with quartiles in brackets.")
    for name in arguments.parts or parts:
        torch.manual_seed(0)
        print(f"\n{parts[name].__doc__}")
        with tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as folder:
            parts[name](Path(folder), arguments.rounds, arguments.device)


if __name__ == "__main__":
    main()
