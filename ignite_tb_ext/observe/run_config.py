"""What a run was."""

import inspect
import json
import re
import zlib
from collections.abc import Iterator
from contextlib import suppress
from functools import partial
from types import ModuleType
from typing import Any

from ignite.engine import Engine, Events
from torch import Tensor, nn
from torch.optim import Optimizer
from torch.utils.data import ConcatDataset, DataLoader, Subset

from ignite_tb_ext._checks import optional_module
from ignite_tb_ext._distributed.groups import rank, world_size
from ignite_tb_ext._secrets import learn, redacted
from ignite_tb_ext._torch.loss_functions import is_torchs, reduction_of
from ignite_tb_ext._torch.modules import device_of, named_modules, named_parameters, unwrap
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext._torch.optimizers import Optimizers, as_optimizers
from ignite_tb_ext._torch.samples import batch_size
from ignite_tb_ext.core import Handler, Run, Stage
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.core.settings import call_of, settings_of
from ignite_tb_ext.engine.control import Control
from ignite_tb_ext.engine.evaluators import schedulers_of
from ignite_tb_ext.engine.isolation.preserve import models_used_by
from ignite_tb_ext.engine.network import current_inputs, models_of, networks
from ignite_tb_ext.observe.support.environment import environment
from ignite_tb_ext.observe.support.observer import Observer
from ignite_tb_ext.sinks.json_values import fields_of, plain
from ignite_tb_ext.sinks.records import ConfigRecord
from ignite_tb_ext.sinks.sink import Sinks
from ignite_tb_ext.state.fields import unsaved

_RATES = re.compile("drop|^momentum$|^eps$")
_MOST_VARIANTS = 32


class RunConfig(Observer):
    """Logs `config` once, after the first iteration: W&B's config, and text in TensorBoard.

    It holds `handlers` with their arguments, `networks` (class, parameter counts, frozen layers,
    dropout and the like, optimizers and their groups), `losses` with their options, `input_shapes`,
    `batch_size`, `batches_per_epoch`, `max_epochs`, `device`, `world_size`, `dataset` with its
    transforms, `loader`, torch's `seed`, `threads`, `versions` and `git_commit`. It draws no batch.
    A value that cannot be serialised becomes its name. `Monitor` has one, which gives way to yours.

    Keys, tokens and passwords become `***`. Of transforms, and of handlers that are not this
    library's, only the class and the arguments that are plain numbers are recorded.

    Args:
        sink: A sink, or a list of them.
        config: Your own settings: a dict, a dataclass or an argparse namespace. They go at the top
            level; where one has the name of an entry above and differs, that moves to `observed`.
        model: For an engine that has no step events.
        optimizer: The optimizer of such an engine.

    Notes:
        - A secret's value, and those of environment variables with such names, are redacted
          wherever they appear. `max_tokens`, `tokenizer` and `pad_token="<pad>"` stay.
        - What `wandb.init(config=…)` or a sweep has set is never overwritten: an entry of the same
          name that differs goes under `observed`. The key `set_by_ignite_tb_ext` lists this
          library's entries, so that a resumed run replaces them. `RunConfig` takes `wandb.config`
          too. Optimizer groups are recorded as they were before the first update; what `OneCycle`
          sets has its name as the value. `input_shapes` and `batch_size` are those of one rank, and
          `batches_per_epoch` is `None` for data of unknown length.

    Examples:
        >>> RunConfig(sink, {"note": "first try"}).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> [(_, config)] = sink.configs["config"]
        >>> config["note"], config["input_shapes"], config["networks"]["model"]["parameters"]
        ('first try', [[8, 4]], 15)
    """

    spans_runs = True

    _logged: bool = unsaved(False)
    _first_groups: dict[str, Any] | None = unsaved(None)
    _first_batch: Any = unsaved(None)

    needs_networks = True

    def __init__(
        self,
        sink: Sinks,
        config: Any = None,
        *,
        model: nn.Module | None = None,
        optimizer: Optimizers | None = None,
    ) -> None:
        super().__init__(sink)
        if config is not None and fields_of(config) is None:
            raise TypeError(
                "config must be a dict, a dataclass or an argparse namespace, got "
                f"{type(config).__name__}. Pass vars() of it; a model goes in model=."
            )
        if model is None and optimizer is not None:
            raise ValueError("RunConfig was given an optimizer without its model. Pass model= too.")
        self.config = config
        learn({} if config is None else plain(config))  # for messages before it is logged
        self.model = optional_module("model", model)
        self.optimizer = None if optimizer is None else as_optimizers(optimizer)

    def register(self, engine: Engine) -> None:
        def is_first(engine: Engine) -> bool:
            return self._first_groups is None

        self.listen(engine, Events.ITERATION_STARTED, self._note_start, Stage.REPORT, when=is_first)

    def observe(self, engine: Engine) -> None:
        self._logged = True
        batch, self._first_batch = self._first_batch, None
        if self.sink.members and rank() == 0:
            config = self._described(engine, engine.state.batch if batch is None else batch)
            record = ConfigRecord("config", self.iteration(engine), redacted(config))
            self.sink.submit(record.tag, lambda: [record])

    def schedule_observe(self, engine: Engine, event: Any) -> None:
        event = event or Events.ITERATION_COMPLETED
        self.listen(engine, event, self.observe, Stage.REPORT, when=lambda _: not self._logged)

    def _note_start(self, engine: Engine) -> None:
        """Note the optimizers' settings before the first update, and so before a scheduler acts."""
        self._first_batch = engine.state.batch  # MONAI takes it apart during the iteration
        self._first_groups = {}  # so that an exception is not raised on every iteration
        weights = (p for network in networks(engine) for p in network.parameters.values())
        if not any(map(nn.parameter.is_lazy, weights)):  # else they cannot be counted yet
            self._first_groups = self._optimizers(engine)

    def _optimizers(self, engine: Engine) -> dict[str, Any]:
        named = {network.name: network.optimizers for network in networks(engine)}
        if self.optimizer is not None:
            named["model"] = self.optimizer
        described = {name: list(map(_optimizer, each)) for name, each in named.items()}
        for control in Run(engine).handlers(Control):
            for network in control.networks(engine) if control.overwrites else ():
                for group in (g for one in described[network.name] for g in one["groups"]):
                    group |= dict.fromkeys(control.overwrites & {*group}, type(control).__name__)
        return described

    def _described(self, engine: Engine, batch: Any) -> dict[str, Any]:
        models = models_of(engine) | ({} if self.model is None else {"model": self.model})
        optimizers = self._first_groups or self._optimizers(engine)
        loader, inputs = engine.state.dataloader, list(tensors_in(current_inputs(engine, batch)))
        devices = [*map(device_of, models.values()), *(tensor.device for tensor in inputs)]
        seen = {
            "networks": {
                name: _model(model) | {"optimizers": optimizers.get(name, [])}
                for name, model in models.items()
            },
            "input_shapes": [list(tensor.shape) for tensor in inputs],
            "batch_size": getattr(loader, "batch_size", None) or batch_size(batch),
            "batches_per_epoch": engine.state.epoch_length,
            "max_epochs": engine.state.max_epochs,
            "device": next(filter(None, devices), None),
            "world_size": world_size(),
            "dataset": _dataset(getattr(loader, "dataset", None)),
            "loader": _loader(loader),
            "losses": _losses(engine),
            "schedulers": list(map(call_of, schedulers_of(engine))),
            **environment(),
            "handlers": _handlers(engine),
        }
        ours: dict[str, Any] = plain(seen)
        theirs: dict[str, Any] = {} if self.config is None else plain(self.config)
        displaced = {key: value for key, value in ours.items() if theirs.get(key, value) != value}
        return theirs | ours | ({"observed": displaced} if displaced else {}) | theirs


def _count(parameters: Any) -> int:
    return sum(parameter.numel() for parameter in parameters if not nn.parameter.is_lazy(parameter))


def _model(model: nn.Module) -> dict[str, Any]:
    parameters = named_parameters(model).values()
    owned = {name: list(m.parameters(recurse=False)) for name, m in named_modules(model).items()}
    return {
        "class": type(unwrap(model)).__name__,
        "parameters": _count(parameters),
        "trainable_parameters": _count(p for p in parameters if p.requires_grad),
        "layers": _layers(model),
        "frozen_layers": [
            name for name, own in owned.items() if own and not any(p.requires_grad for p in own)
        ],
    }


def _optimizer(optimizer: Optimizer) -> dict[str, Any]:
    """The rate is the one that a schedule sets out from, so that it is the same after a restart."""
    groups = [
        {key: plain(value) for key, value in group.items() if key not in ("params", "param_names")}
        | ({"lr": plain(group["initial_lr"])} if "initial_lr" in group else {})
        | {"parameters": _count(group["params"])}
        for group in optimizer.param_groups
    ]
    return {"class": type(optimizer).__name__, "groups": groups}


def _handlers(engine: Engine) -> dict[str, Any]:
    """The handlers by class, in an order that does not depend on how they were attached."""
    attached = [h for h in Run(engine).handlers(Handler) if not isinstance(h, RunConfig)]
    described = [
        (type(handler).__name__, plain(settings_of(handler)))
        for handler in (*attached, *_other_handlers(engine))
    ]
    handlers: dict[str, Any] = {}
    for name, arguments in sorted(described, key=json.dumps):
        alike = sum(key.split()[0] == name for key in handlers)
        handlers[f"{name} {alike + 1}" if alike else name] = arguments
    return handlers


def _other_handlers(engine: Engine) -> list[Any]:
    """Objects that were added in Ignite's way, such as a `Checkpoint`, a scheduler or a metric."""
    return [
        owner
        for owner in owners_of(engine)
        if not (inspect.isroutine(owner) or isinstance(owner, nn.Module | Engine | ModuleType))
        and not type(owner).__name__.startswith("_")
    ]


def _dataset(dataset: Any) -> dict[str, Any] | None:
    if dataset is None:
        return None
    described: dict[str, Any] = {"class": type(dataset).__name__, "size": None, "transforms": []}
    with suppress(TypeError, NotImplementedError):
        described["size"] = len(dataset)
    for part in _innermost(dataset):
        # torchvision's `transforms` is only the other two joined, unless it was given alone.
        own = {"transforms": getattr(part, "transform", None)}
        own["target_transforms"] = getattr(part, "target_transform", None)
        if all(transform is None for transform in own.values()):
            own["transforms"] = getattr(part, "transforms", None)
        for key, transform in own.items():
            if (steps := _transforms(transform)) and steps != described.get(key):
                described[key] = described.get(key, []) + steps
    return described


def _innermost(dataset: Any) -> Iterator[Any]:
    if isinstance(dataset, Subset):
        yield from _innermost(dataset.dataset)
    elif isinstance(dataset, ConcatDataset):
        for part in dataset.datasets:
            yield from _innermost(part)
    else:
        yield dataset


def _transforms(transform: Any) -> list[str]:
    if transform is None:
        return []
    steps = transform.transforms if type(transform).__name__ == "Compose" else transform
    if isinstance(steps, list | tuple):
        return [text for step in steps for text in _transforms(step)]
    return [call_of(transform)]


def _layers(model: nn.Module) -> dict[str, list[str]]:
    """By class, the different settings of the layers without weights, and of all that drop out."""
    found: dict[str, dict[str, None]] = {}
    for layer in named_modules(model).values():
        settings = settings_of(layer) if next(layer.parameters(), None) is None else {}
        settings |= {k: v for k, v in vars(layer).items() if _RATES.search(k) and type(v) is float}
        if text := ", ".join(f"{name}={value}" for name, value in settings.items()):
            found.setdefault(type(layer).__name__, {})[text] = None
    return {kind: list(texts)[:_MOST_VARIANTS] for kind, texts in found.items()}


def _losses(engine: Engine) -> list[str]:
    """Those of the ready engines; or else the modules in the step that are no models."""
    found = [network.task.loss_fn for network in networks(engine) if network.task.loss_fn]
    others = (m for m in models_used_by(engine) if next(m.parameters(), None) is None)
    return [_loss(loss) for loss in found or dict.fromkeys(others)]


def _loss(loss: Any) -> str:
    keywords = loss.keywords if isinstance(loss, partial) else {}
    more = [f"{k}={v}" for k, v in keywords.items() if isinstance(v, int | float)]
    if is_torchs(loss) or "reduction" in keywords or hasattr(loss, "reduction"):
        more.append(f"reduction={reduction_of(loss)}")
    held = dict(loss.named_buffers()) if isinstance(loss, nn.Module) else keywords
    more += [f"{k}={_values(v)}" for k, v in held.items() if isinstance(v, Tensor)]
    return ", ".join([call_of(loss), *more])


def _values(tensor: Tensor) -> str:
    """The first few, and a checksum if there are more."""
    values = tensor.flatten().tolist()
    more = [f"... {zlib.crc32(repr(values).encode()):08x}"] * (len(values) > _MOST_VARIANTS)
    return f"[{', '.join([f'{value:.6g}' for value in values[:_MOST_VARIANTS]] + more)}]"


def _loader(loader: Any) -> dict[str, Any] | None:
    if not isinstance(loader, DataLoader):
        return None
    sampler = getattr(loader.batch_sampler, "sampler", loader.sampler)
    return {
        "sampler": call_of(sampler),
        "shuffle": getattr(sampler, "shuffle", "Random" in type(sampler).__name__),
        "seed": loader.generator and loader.generator.initial_seed(),
        "drop_last": loader.drop_last,
        "workers": loader.num_workers,
    }
