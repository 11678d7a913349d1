"""Independent references that many tests share."""

import io
import logging
import re
import time
import warnings
from collections import Counter, UserDict, UserList
from contextlib import contextmanager

import numpy as np
import PIL.Image
import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode

CUDA = pytest.param("cuda", marks=pytest.mark.cuda)
SIMULATED = pytest.param("sim", marks=pytest.mark.simulated)
DEVICES = ["cpu", CUDA, SIMULATED]


class Kill(BaseException):
    """Ends a run as SIGKILL would, with no chance to save."""


def mostly_slow(cases, *, quick):
    """For `parametrize`: plain `pytest` runs the `quick` ones of these cases, and tox runs all."""
    return [c if c in quick else pytest.param(c, marks=pytest.mark.slow) for c in cases]


def mlp(inputs=4, outputs=3, dtype=torch.float32, seed=0):
    torch.manual_seed(seed)
    return nn.Sequential(nn.Linear(inputs, 8), nn.Tanh(), nn.Linear(8, outputs)).to(dtype)


def sgd(model, lr=0.1):
    return torch.optim.SGD(model.parameters(), lr=lr, momentum=0.9)


def batches(sizes=(8, 8, 8, 8), dtype=torch.float32, seed=1, device="cpu"):
    """Classification batches for `mlp`."""
    generator = torch.Generator().manual_seed(seed)
    return [
        (
            torch.randn(size, 4, generator=generator, dtype=dtype).to(device),
            torch.randint(3, (size,), generator=generator).to(device),
        )
        for size in sizes
    ]


def joined(window):
    """Several batches as one big one."""
    return tuple(torch.cat(parts) for parts in zip(*window, strict=True))


def plain_loop(model, optimizer, loss_fn, data):
    """The yardstick. Returns each step's loss, and each step's gradients by name."""
    losses, gradients = [], []
    for *inputs, target in data:
        optimizer.zero_grad()
        loss = loss_fn(model(*inputs), target)
        loss.backward()
        losses.append(loss.item())
        gradients.append(gradients_of(model.named_parameters()))
        optimizer.step()
    return losses, gradients


def gradients_of(named_parameters):
    return {name: p.grad.to_dense().clone() for name, p in named_parameters if p.grad is not None}


def assert_identical(actual, expected):
    """Bit for bit: two modules or optimizers, or any nesting of tensors and numbers."""
    actual, expected = (
        x.state_dict() if hasattr(x, "state_dict") else x for x in (actual, expected)
    )
    if isinstance(expected, dict):
        assert list(actual) == list(expected)
        actual, expected = list(actual.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for one, other in zip(actual, expected, strict=True):
            assert_identical(one, other)
    elif isinstance(expected, torch.Tensor | np.ndarray):
        actual, expected = (torch.as_tensor(x) for x in (actual, expected))
        torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)
    else:
        assert actual == expected


def relative_error(actual, expected):
    """Of two dicts of tensors, taken as one vector each."""
    assert actual.keys() == expected.keys()
    one, other = (
        torch.cat([d[k].detach().double().flatten() for k in expected]) for d in (actual, expected)
    )
    return float((one - other).norm() / other.norm().clamp(min=1e-300))


class _Strict(logging.Handler):
    def __init__(self, patterns):
        super().__init__()
        self.patterns = patterns

    def emit(self, record):
        if any(re.match(pattern, record.getMessage()) for pattern in self.patterns):
            pytest.fail(f"warned: {record.getMessage()}")


@contextmanager
def failing_on(*patterns):
    """A filter alone is not enough: the library logs a warning that has been made an error."""
    logger, handler = logging.getLogger("ignite_tb_ext"), _Strict(patterns)
    logger.addHandler(handler)
    try:
        with warnings.catch_warnings():
            for pattern in patterns:
                warnings.filterwarnings("error", pattern)
            yield
    finally:
        logger.removeHandler(handler)


def global_hooks():
    """All of torch's tables of hooks on every module."""
    return [
        table for name, table in vars(nn.modules.module).items() if re.match("_global.*hooks", name)
    ]


def wait_for(path):
    """A file that another thread or process is going to write."""
    deadline = time.monotonic() + 60
    while not path.exists():
        assert time.monotonic() < deadline, f"{path} never came"
        time.sleep(0.005)


def steps(series):
    return [step for step, _ in series]


def values(series):
    return [value for _, value in series]


def read_events(folder):
    """TensorBoard's own reader, keeping every record."""
    kinds = ("scalars", "histograms", "images", "tensors")
    return EventAccumulator(str(folder), dict.fromkeys(kinds, 0)).Reload()


def read_scalars(folder):
    events = read_events(folder)
    return {
        tag: [(event.step, event.value) for event in events.Scalars(tag)]
        for tag in events.Tags()["scalars"]
    }


def decode_png(data):
    return np.array(PIL.Image.open(io.BytesIO(data)))


def quantile_from_buckets(edges, counts, share):
    """Read a quantile off a histogram, as TensorBoard's distribution charts do."""
    total = np.concatenate([[0], np.cumsum(counts)])
    wanted = share * total[-1]
    at = np.searchsorted(total, wanted) - 1
    return edges[at] + (edges[at + 1] - edges[at]) * (wanted - total[at]) / counts[at]


class CountOperations(TorchDispatchMode):
    """Counts this thread's tensor operations by name, and the reads of a tensor's value."""

    def __init__(self):
        super().__init__()
        self.operations = Counter()
        self._conversions = _CountConversions()

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.operations[function.overloadpacket.__name__] += 1
        return function(*args, **(kwargs or {}))

    def __enter__(self):
        self._conversions.__enter__()
        return super().__enter__()

    def __exit__(self, *exception):
        super().__exit__(*exception)
        self._conversions.__exit__(*exception)

    @property
    def reads(self):
        stalling = ("_local_scalar_dense", "is_nonzero", "equal", "nonzero", "masked_select")
        return sum(self.operations[name] for name in stalling) + self._conversions.count


class _CountConversions(torch.overrides.TorchFunctionMode):
    """On the CPU these reach no operator, but on a GPU they would stall."""

    count = 0

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.count += getattr(function, "__name__", "") in ("tolist", "numpy", "__array__", "cpu")
        return function(*args, **(kwargs or {}))


class Apply(nn.Module):
    """A function as a layer."""

    def __init__(self, function=lambda x: x):
        super().__init__()
        self.function = function

    def forward(self, x):
        return self.function(x)


class Log(UserList):
    """A list that is out of the library's sight, so that no dry run or resume restores it."""

    __module__ = "collections"


class Notes(UserDict):
    """A dict of the same kind."""

    __module__ = "collections"
