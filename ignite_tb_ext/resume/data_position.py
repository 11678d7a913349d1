"""The place in the data, and how to get back to it."""

import inspect
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import numpy as np
import torch
from ignite.engine import Engine
from torch import Tensor
from torch.utils.data import DataLoader, IterableDataset

from ignite_tb_ext._compat.ignite_compat import data_iterator, set_data_iterator
from ignite_tb_ext._compat.torch_compat import (
    has_live_workers,
    loader_with_waiting_pass,
    skip_batch,
)
from ignite_tb_ext._torch.loaders import LoaderParts, epoch_takers
from ignite_tb_ext._torch.nested import leaves
from ignite_tb_ext._torch.rng import rng_state
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.resume.pipeline import Pipeline
from ignite_tb_ext.resume.serialization import saves_itself
from ignite_tb_ext.state.fingerprints import fingerprint


class DataPosition:
    """Follows the engine's iterator, so that an equal one can be made in another process.

    A loader draws random numbers at `iter()`, for its workers' seeds, and at the first `next()`, to
    shuffle. With the RNG state of both moments, and the number of batches taken since, the pass can
    be replayed. A checksum of one of its batches tells whether the replay was true.

    Args:
        save_every: The iterations between regular checkpoints.
        report: Is told, before the first fetch after `restore`, why the place is not exact.
    """

    def __init__(self, save_every: int, report: Callable[[str], None]) -> None:
        self._save_every, self._report = save_every, report
        self._given: Any = None  # the data that `run` was given
        self._trouble: tuple[Any, str] | None = None  # with the data that it is about
        self._iterator: Iterator[Any] | None = None
        self._announced: dict[str, Any] | None = None
        self._pass: dict[str, Any] = {}
        self._blanks: list[tuple[dict[str, Any], str]] = []  # of a stream, before it was loaded
        self._pipelines: dict[int, Pipeline] = {}  # by the data's id

    def start_run(self, engine: Engine) -> None:
        self._given, self._trouble = engine.state.dataloader, None
        self._pipelines = {id(self._given): self._pipeline(self._given)}

    def moment(self, engine: Engine, *, brief: bool = False) -> dict[str, Any]:
        return self._pipeline(engine.state.dataloader).moment(brief=brief)

    def go_to(self, moment: Mapping[str, Any], data: Any) -> None:
        self._pipeline(data).go_to(moment)

    def iter_is_next(self, engine: Engine) -> None:
        data, blanks, self._blanks = engine.state.dataloader, self._blanks, []
        for stream, name in blanks:  # Hugging Face's streams begin every pass at a loaded state
            stream[name] = None if isinstance(stream[name], dict) else stream[name]
        epochs = [getattr(part, "epoch", None) for part in epoch_takers(data)]
        epochs = [int(epoch) if isinstance(epoch, int) else None for epoch in epochs]
        self._announced = {"at_iter": self.moment(engine), "sampler_epochs": epochs}
        self._announced["has_workers"] = has_live_workers(data)
        self._announced["was_waiting"] = loader_with_waiting_pass(data) is not None

    def before_fetch(self, engine: Engine) -> None:
        self._follow(engine)
        data, number = engine.state.dataloader, self._pass["taken"] + 1
        if self._trouble is not None and self._trouble[0] is data:  # else `set_data` has come since
            self._report(self._trouble[1])
        self._trouble = None
        saved_next = (engine.state.iteration + 1) % self._save_every == 0
        # A signal gives no notice, and a stream may differ only later: check at powers of two.
        now_and_then = number & (number - 1) == 0 and not _is_indexed(data)
        # A loader inside is about to shuffle again.
        restarts = [n for n in self._pipeline(data).inner_lengths if (number - 1) % n == 0]
        if restarts:
            restart = number, self.moment(engine)
            self._pass["inner"] = self._pass.get("inner", {}) | dict.fromkeys(restarts, restart)
        if number == 1:
            self._pass["at_first"] = self.moment(engine, brief=True)
        elif saved_next or now_and_then or restarts:
            self._pass["next_check"] = self.moment(engine, brief=True)

    def after_fetch(self, engine: Engine) -> None:
        self._follow(engine)
        taken = self._pass["taken"] = self._pass["taken"] + 1
        rng = self._pass.pop("next_check", None)
        if taken == 1 or rng is not None:
            checksum = _checksum(engine.state.batch)
            self._pass["check"] = {"number": taken, "streams": rng, "checksum": checksum}

    @property
    def taken(self) -> int:
        """The batches of this pass so far."""
        return int(self._pass.get("taken", 0))

    def beginning(self, engine: Engine) -> dict[str, Any] | None:
        """What `same_pass` needs, if this pass is over the data that `run` was given."""
        names = ("at_iter", "at_first", "sampler_epochs")
        is_given = engine.state.dataloader is self._given and "at_first" in self._pass
        is_repeatable = is_given and not self._pass.get("was_waiting")
        return {name: self._pass[name] for name in names} if is_repeatable else None

    def mark(self, engine: Engine) -> dict[str, Any] | None:
        """The present place, without a loader's own state. None before a pass has been begun."""
        if engine.state.dataloader is None or data_iterator(engine) is None:
            return None
        self._follow(engine)
        if not self._pass["taken"] and type(self._iterator) is type(iter(())):
            return None  # as `Phases` leaves it, to have Ignite begin the next
        return self._place(engine)

    def rng_before_fetch(self, engine: Engine, mark: dict[str, Any] | None) -> dict[str, Any]:
        """The RNG state before the fetch, if only a new pass can have changed it since the mark."""
        latest = self._announced or self._pass
        is_new_pass = mark is not None and latest["at_iter"] is not mark["at_iter"]
        return latest["at_iter"] if is_new_pass else self.moment(engine)

    def release_iterator(self) -> None:
        """Drop the reference to the iterator, which would keep its worker processes alive."""
        self._iterator = None

    def state_dict(self, engine: Engine) -> dict[str, Any] | None:
        if engine.state.dataloader is None:
            return None
        self._follow(engine)
        return with_own_state(engine, self._place(engine))

    def restore(self, engine: Engine, saved: Mapping[str, Any] | None) -> None:
        """Give the engine an iterator in that place."""
        data: Any = engine.state.dataloader
        if saved is None or data is None:
            return
        self._pass = {key: value for key, value in saved.items() if key != "loader"}
        if "loader" in saved and saves_itself(data) and not _starts_late(data):
            stream = LoaderParts.of(data).stream
            parts = {} if stream is None or is_users(type(stream)) else vars(stream)
            self._blanks = [(parts, name) for name, value in parts.items() if value is None]
            self.go_to(saved["at_iter"], data)  # a sampler without state of its own draws again
            data.load_state_dict(saved["loader"])
            self._iterator, trouble = _rest_of_pass(data), None
            if getattr(data, "num_workers", 0) and not _is_used_up(data, saved["taken"]):
                trouble = "if the loader's workers draw random numbers, its state_dict omits them"
        elif _is_used_up(data, saved["taken"]) and data.num_workers:
            self._iterator, trouble = iter(()), None
            _start_workers(data)
        else:
            self._iterator, engine.state.batch, trouble = _replay(self._pipeline(data), saved)
        if has_live_workers(data) and (
            saved.get("has_workers") or _is_used_up(data, saved["taken"])
        ):
            trouble = trouble or _draws_in_workers(data)
        if self._pipeline(data).has_threads:
            trouble = "a thread of the data set's own changes it, so it starts afresh"
        self._announced = None
        set_data_iterator(engine, self._iterator)
        if saved.get("replaced") and data is self._given and (trouble or not saved["taken"]):
            trouble = (
                "set_data had replaced the data, and has not been called since the restart. Call "
                "it in a handler of every EPOCH_STARTED, since that event is fired again"
            )
        self._trouble = None if trouble is None else (data, trouble)

    def _pipeline(self, data: Any) -> Pipeline:
        return self._pipelines.get(id(data)) or self._pipelines.setdefault(id(data), Pipeline(data))

    def _place(self, engine: Engine) -> dict[str, Any]:
        return {**self._pass, "replaced": engine.state.dataloader is not self._given}

    def _follow(self, engine: Engine) -> None:
        iterator = data_iterator(engine)
        if self._announced is None and iterator is self._iterator:
            return
        if self._announced is None:  # by `set_data`, a moment ago
            self.iter_is_next(engine)
        self._pass = {**(self._announced or {}), "taken": 0, "check": None}
        self._iterator, self._announced = iterator, None


def with_own_state(engine: Engine, place: dict[str, Any] | None) -> dict[str, Any] | None:
    """The position, with the present state of a loader that has one."""
    data: Any = engine.state.dataloader
    with suppress(AttributeError, NotImplementedError):  # Accelerate's loader may lack one inside
        return {**place, "loader": data.state_dict()} if place and saves_itself(data) else place
    return place


def position_after(data: Any, batches: int) -> dict[str, Any]:
    """A place to `restore`, in a pass that starts now."""
    check = {"number": 0, "streams": None, "checksum": 0}
    return {"at_iter": rng_state(data), "sampler_epochs": [], "taken": batches, "check": check}


def _is_indexed(data: Any) -> bool:
    if isinstance(data, DataLoader):
        return not isinstance(data.dataset, IterableDataset)
    return isinstance(data, Sequence)


def _rest_of_pass(data: Any) -> Any:
    """A loader of torchdata's nodes would go on to the next pass, if none of this one is left."""
    with ExitStack() as stack:
        if getattr(data, "restart_on_stop_iteration", False):
            stack.callback(setattr, data, "restart_on_stop_iteration", True)
            data.restart_on_stop_iteration = False
        return iter(data)


def _starts_late(data: Any) -> bool:
    """Whether it is a package's that shuffles only at the first `next`, as Accelerate's does."""
    is_packages = isinstance(data, DataLoader) and not is_users(type(data))
    return is_packages and inspect.isgeneratorfunction(type(data).__iter__) and _is_indexed(data)


def _is_used_up(data: Any, taken: int) -> bool:
    sized = _is_indexed(data) and hasattr(getattr(data, "sampler", None), "__len__")
    return sized and taken == len(data)


@contextmanager
def same_pass(pipeline: Pipeline, saved: Mapping[str, Any]) -> Iterator[Iterator[Any]]:
    """Yields an iterator at the start of a saved pass. It sets the RNG state."""
    data = pipeline.data
    if saved.get("has_workers"):
        _start_workers(data)
    if (
        not saved.get("was_waiting", True)
        and (loader := loader_with_waiting_pass(data)) is not None
    ):
        loader.load_state_dict({})  # Accelerate has begun a first pass, and this is a later one
    samplers = zip(epoch_takers(data), saved["sampler_epochs"], strict=False)
    with ExitStack() as afterwards:
        for part, then in samplers:
            if then is not None:
                afterwards.callback(part.set_epoch, part.epoch)
                part.set_epoch(then)
        pipeline.go_to(saved["at_iter"])
        iterator = iter(data)
        if "at_first" in saved:  # else the first batch followed `iter()` at once
            pipeline.go_to(saved["at_first"])
        yield iterator


def _start_workers(data: Any) -> None:
    """A loader draws a seed as it starts persistent workers, and in no later pass."""
    if getattr(data, "persistent_workers", False) and not has_live_workers(data):
        iter(data)


def _draws_in_workers(loader: DataLoader[Any]) -> str | None:
    """Loads one sample in this process, to see whether that changes anything."""
    with preserve_state(loader):
        pipeline, dataset = Pipeline(loader), loader.dataset
        before = fingerprint(pipeline.moment())
        with suppress(Exception):  # a data set may load only in a worker, or have other keys
            sample = next(iter(dataset)) if isinstance(dataset, IterableDataset) else dataset[0]
            loader.collate_fn(sample if loader.batch_sampler is None else [sample])
            if fingerprint(pipeline.moment()) == before:
                return None
    return (
        "persistent workers keep an RNG state of their own, so the samples come in the same order, "
        "but with other random numbers. Turn persistent_workers off"
    )


def _replay(pipeline: Pipeline, saved: Mapping[str, Any]) -> tuple[Iterator[Any], Any, str | None]:
    """The iterator, the last batch that had been taken, and why the replay is not exact."""
    check, restarts = saved["check"], dict(saved.get("inner", {}).values())
    batch = trouble = None
    with same_pass(pipeline, saved) as iterator:
        try:
            for number in range(1, saved["taken"] + 1):
                if number in restarts:
                    pipeline.go_to(restarts[number])
                if number not in (check["number"], saved["taken"]):
                    skip_batch(iterator)
                    continue
                if number == check["number"] and check["streams"] is not None:
                    pipeline.go_to(check["streams"])
                batch = next(iterator)
                if number == check["number"] and _checksum(batch) != check["checksum"]:
                    trouble = (
                        "replaying the data gave another batch than before. Either the data has "
                        "changed, or it has randomness or state of its own; give such a loader "
                        "state_dict() and load_state_dict()"
                    )
        except StopIteration:
            trouble = f"the data ends before the {saved['taken']} batches that had been taken"
    return iterator, batch, trouble


def _checksum(batch: Any) -> int:
    running = 0
    # Saved checksums do not cover the fields of a dataclass.
    for _, value in leaves(batch, lambda part: not isinstance(part, tuple | list | Mapping)):
        if isinstance(value, Tensor) and value.layout == torch.strided and not value.is_nested:
            value = value.detach().cpu().contiguous().reshape(-1).view(torch.uint8).numpy()
        if isinstance(value, np.ndarray) and value.dtype != object:
            running = zlib.crc32(value.tobytes(), running)
        elif isinstance(value, str | int | float):
            running = zlib.crc32(ascii(value).encode(), running)
    return running
