"""The public names and tags as they are now.

`python -m tests.released.surface` adds the new ones to the pinned files. It changes no line that
is there already.
"""

import dataclasses
import enum
import importlib
import inspect
import re
import tempfile
from pathlib import Path

import torch
from torch import nn

import ignite_tb_ext as tb
from tests.contracts.scenario import Scenario
from tests.contracts.table import TOGETHER
from tests.support import sgd

NAMES, TAGS = (Path(__file__).with_name(name) for name in ("names.txt", "tags.txt"))
MODULES = {
    "": tb.__all__,
    ".views": tb.views.__all__,
    ".functional": tb.functional.__all__,
    ".analysis": tb.analysis.__all__,
    ".sinks.outlet": ["Outlet"],
    ".observe.doctor.signals": ["LossCurve", "NetworkSignals", "Update", "Origin"],
    ".observe.activations": ["LayerStats"],
}


def names():
    """By dotted name: the parameters of what is called, an enum's value, or else nothing."""
    found = {}
    for path, exported in MODULES.items():
        module = importlib.import_module(f"ignite_tb_ext{path}")
        for name in exported:
            value, dotted = getattr(module, name), f"{path}.{name}".lstrip(".")
            found[dotted] = described(value)
            for member in members(value) if inspect.isclass(value) else ():
                found[f"{dotted}.{member}"] = described(getattr(value, member, None))
    return found


def members(kind):
    if issubclass(kind, enum.Enum):
        return list(kind.__members__)
    ours = [base for base in kind.__mro__ if base.__module__.startswith("ignite_tb_ext")]
    found = {name for base in ours for name in vars(base)}
    if dataclasses.is_dataclass(kind):
        found |= {field.name for field in dataclasses.fields(kind)}
    return sorted(name for name in found if not name.startswith("_"))


def described(value):
    if isinstance(value, enum.Enum):
        return [f"={value.value!r}"]
    is_enum = inspect.isclass(value) and issubclass(value, enum.Enum)
    if is_enum or not callable(value):
        return []
    parameters = inspect.signature(value).parameters.values()
    return [_parameter(parameter) for parameter in parameters if parameter.name[0] != "_"]


def _parameter(parameter):
    """Such as `x`, `*x`, or `x!=1` for a keyword-only one with a default."""
    marks = {parameter.VAR_POSITIONAL: "*", parameter.VAR_KEYWORD: "**"}
    text = marks.get(parameter.kind, "") + parameter.name
    text += "!" * (parameter.kind is parameter.KEYWORD_ONLY)
    if parameter.default is parameter.empty:
        return text
    default = getattr(parameter.default, "__name__", None) or repr(parameter.default)
    return f"{text}={re.sub(' +', '', default)}"


def tags(folder):
    """Every `kind tag` that all handlers together log, and that a GAN's do."""
    run, sink = Scenario(folder), tb.MemorySink()
    for row in (row for row in TOGETHER if not row.users):
        handler, engine = row.build(run, sink)
        handler.attach(engine)
    tb.GradientStats(sink, every=2, per_layer=True).attach(run.trainer)
    run.run()

    generator = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Unflatten(1, (1, 2, 2)))
    critic = nn.Sequential(nn.Flatten(), nn.Linear(4, 1))
    trainer = tb.create_gan_trainer(generator, critic, sgd(generator), sgd(critic), latent_dim=2)
    data = [torch.rand(4, 1, 2, 2)] * 2
    cadences = dict.fromkeys(("loss_every", "histograms_every", "stats_every", "images_every"), 2)
    tb.Monitor(sink, images=data, **cadences).attach(trainer)
    tb.ActivationStats(sink, every=1).attach(trainer)
    trainer.run(data)
    return {f"{type(record).__name__} {record.tag}" for record in sink.records}


def pinned_names():
    lines = (line.split() for line in NAMES.read_text("utf-8").splitlines())
    return {name: parameters for name, *parameters in lines}


if __name__ == "__main__":
    pinned = names() | pinned_names()
    NAMES.write_text("".join(" ".join([n, *p]) + "\n" for n, p in sorted(pinned.items())), "utf-8")
    with tempfile.TemporaryDirectory() as folder:
        known = tags(Path(folder)) | set(TAGS.read_text("utf-8").splitlines())
    TAGS.write_text("".join(f"{tag}\n" for tag in sorted(known)), "utf-8")
