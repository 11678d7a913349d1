"""What a case is, and how it is run."""

import random
import tempfile
import warnings
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import Path
from time import process_time
from typing import NamedTuple

import numpy as np
import torch
import torch.distributed as dist
from ignite.engine import Engine
from torch import nn

import ignite_tb_ext as tb


@dataclass
class Script:
    """A training script, up to the call of `run`.

    Attributes:
        score: After training, how good the model is by a measure of the script's own. Higher is
            better.
        model: With `optimizer`, for a trainer that has no step events. It is given an adapter.
        evaluator: Is run on `valid_data` after each epoch, by `Validate`. Without `valid_data`, the
            script runs it by itself.
    """

    trainer: Engine
    data: Iterable
    epochs: int
    score: Callable[[], float]
    model: nn.Module | None = None
    optimizer: torch.optim.Optimizer | None = None
    evaluator: Engine | None = None
    valid_data: Iterable | None = None


class Case(NamedTuple):
    """`build(buggy)` makes a bug's `Script` or its twin's. A healthy run's takes no argument."""

    build: Callable[..., Script]
    family: str | None = None
    source: str | None = None
    ranks: int = 1

    def __call__(self, *buggy: bool) -> Script:
        for seed in (random.seed, np.random.seed, torch.manual_seed):
            seed(0)
        script = self.build(*buggy)
        if script.model is not None:
            tb.StepEventsAdapter(script.model, script.optimizer).attach(script.trainer)
        if script.valid_data is not None:
            tb.Validate(script.evaluator, script.valid_data).attach(script.trainer)
        return script


CASES: dict[str, Case] = {}


def bug(family: str, source: str, *, ranks: int = 1):
    """Registers `build(buggy)`, whose docstring says what the mistake is."""
    return lambda build: _register(Case(build, family, source, ranks))


def healthy(build):
    """Registers `build()`."""
    return _register(Case(build))


def _register(case: Case):
    if CASES.setdefault(case.build.__name__, case) is not case:
        raise ValueError(f"Two cases are named {case.build.__name__}.")
    return case.build


class Outcome(NamedTuple):
    score: float
    iterations: int
    seconds: float
    findings: list
    report: str


def run(case: Case, *buggy: bool, doctor: bool = True) -> Outcome:
    """Train, with the doctor at its defaults or without it. With several ranks, the first's."""
    if case.ranks > 1 and not dist.is_initialized():
        with tempfile.TemporaryDirectory() as folder:
            arguments = case.build, case.ranks, buggy, doctor, Path(folder)
            torch.multiprocessing.spawn(_as_rank, arguments, case.ranks)
            return torch.load(Path(folder) / "0", weights_only=False)
    torch.set_num_threads(1)
    began = process_time()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        script = case(*buggy)
        watching = tb.Doctor(evaluator=script.evaluator)
        if doctor:
            watching.attach(script.trainer)
        state = script.trainer.run(script.data, max_epochs=script.epochs)
        score = float(script.score())
    seconds = process_time() - began
    return Outcome(score, state.iteration, seconds, watching.findings, watching.report())


def _as_rank(rank, build, ranks, buggy, doctor, folder):
    store = (folder / "store").as_uri()
    dist.init_process_group("gloo", init_method=store, rank=rank, world_size=ranks)
    torch.save(run(Case(build, ranks=ranks), *buggy, doctor=doctor), folder / str(rank))
    dist.barrier()
    dist.destroy_process_group()
