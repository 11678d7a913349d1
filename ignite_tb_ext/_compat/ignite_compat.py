"""Every use of a private name of Ignite. `tests/test_compat.py` checks each."""

import inspect
from collections.abc import Callable, Iterable, Iterator, Mapping
from types import FrameType
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint
from ignite.metrics import Loss, Metric

HandlerEntry = tuple[Callable[..., Any], tuple[Any, ...], dict[str, Any]]


class QuietExit(BaseException):
    """Ends a run without reaching the user's handlers of `EXCEPTION_RAISED`."""


def handler_lists(engine: Engine) -> dict[Any, list[HandlerEntry]]:
    """The engine's live lists of handlers, by event, in the order in which they run."""
    return engine._event_handlers


def fire_event(engine: Engine, event: Any) -> None:
    """`engine.fire_event` without its linear search of the registered events."""
    getattr(engine, "_fire_event", engine.fire_event)(event)


def is_running(engine: Engine) -> bool:
    """Whether the caller is inside `engine.run`."""
    if not engine.interrupt_resume_enabled:
        return engine._dataloader_iter is not None
    return bool(getattr(engine._internal_run_generator, "gi_running", False))


def enclosing_engines() -> Iterator[Engine]:
    """The engines whose `run` this thread is inside, innermost first."""
    frame = inspect.currentframe()
    while frame is not None:
        if frame.f_code is Engine.run.__code__:
            yield frame.f_locals["self"]
        frame = frame.f_back


def forget_run(engine: Engine) -> None:
    """Let the next `run` do its work. After an exception, Ignite's would return at once."""
    engine._internal_run_generator = None


def step_function(engine: Engine) -> Callable[[Engine, Any], Any]:
    """The script's own, also while a wrapper is called in its place."""
    wrapper = step_wrapper(engine)
    return engine._process_function if wrapper is None else wrapper.watched_step


def batch_options(engine: Engine) -> dict[str, Any]:
    """What `create_supervised_trainer` was told about its batches. Nothing for another engine."""
    names = "device", "non_blocking", "prepare_batch", "model_fn", "model_transform"
    given = ((k, v) for k, v in _step_options(engine).items() if k in names)
    return {k: v for k, v in given if getattr(v, "__module__", None) != "ignite.engine"}


def accumulation_steps(engine: Engine) -> int:
    """The `gradient_accumulation_steps` of `create_supervised_trainer`. 0 for another engine."""
    return int(_step_options(engine).get("gradient_accumulation_steps", 0))


def _step_options(engine: Engine) -> Mapping[str, Any]:
    step = step_function(engine)
    is_ignites = inspect.isfunction(step) and step.__module__ == "ignite.engine"
    return inspect.getclosurevars(step).nonlocals if is_ignites else {}


def step_wrapper(engine: Engine) -> Any:
    called = engine._process_function
    return called if "watched_step" in getattr(called, "__dict__", ()) else None


def wrap_step_function(engine: Engine, wrapper: Any) -> None:
    """Have the engine call `wrapper`, which has the script's as `watched_step`. None undoes it."""
    engine._process_function = wrapper or step_function(engine)


def start_over(engine: Engine, handlers: dict[Any, list[HandlerEntry]]) -> None:
    """Give the engine other handlers, and have it forget a run that is open or interrupted."""
    engine._event_handlers = handlers
    engine._internal_run_generator = engine._dataloader_iter = engine._init_iter = None


def start_over_data(engine: Engine) -> None:
    """Have the next `run` begin a new pass over its data."""
    engine._dataloader_iter = engine._init_iter = None


def on_failure(engine: Engine, action: Callable[[Engine], None] | None) -> None:
    """Call `action` when an exception is about to end `run`, maybe twice. None undoes this.

    A handler on `EXCEPTION_RAISED` cannot serve: once there has been one, Ignite swallows them all.
    """
    vars(engine).pop("_handle_exception", None)
    if action is None:
        return
    handle = engine._handle_exception

    def handle_and_clean_up(error: BaseException) -> None:
        try:
            if isinstance(error, QuietExit):
                raise error
            handle(error)
        except BaseException:
            action(engine)
            raise
        if engine._dataloader_iter is None:  # the user's handler has taken it, but the run is over
            action(engine)

    vars(engine)["_handle_exception"] = handle_and_clean_up


def data_iterator(engine: Engine) -> Iterator[Any] | None:
    """The iterator that the engine draws from. None until the run has made one."""
    return engine._dataloader_iter


def set_data_iterator(engine: Engine, iterator: Iterator[Any]) -> None:
    engine._dataloader_iter = iterator


def start_epoch_at(engine: Engine, batches_done: int) -> None:
    """Have the engine count its next epoch from `batches_done`."""
    engine._init_iter = batches_done


def batches_already_done(engine: Engine) -> int:
    """The batches of the epoch that Ignite, at `EPOCH_STARTED`, takes to be done already."""
    if engine._init_iter is not None:
        return engine._init_iter
    if engine._dataloader_iter is None and engine.state.epoch_length:
        return engine.state.iteration % engine.state.epoch_length
    return 0


def best_saved(checkpoint: Checkpoint) -> Any:
    """The checkpoint's best `(priority, filename)`.

    It is a new object after each saving, even of an equal one.
    """
    return checkpoint._saved[-1] if checkpoint._saved else None


def saved_files(checkpoint: Checkpoint) -> list[tuple[Any, str]]:
    """The checkpoint's files as `(priority, name)`, the best last."""
    return [(item.priority, item.filename) for item in checkpoint._saved]


def set_saved_files(checkpoint: Checkpoint, files: Iterable[tuple[Any, str]]) -> None:
    checkpoint._saved = [Checkpoint.Item(*file) for file in files]


def is_engines_loop(frame: FrameType) -> bool:
    """Whether this is a frame of Ignite's loop over the epochs, or over the batches."""
    return frame.f_code.co_name.startswith(("_internal_run", "_run_once_on_dataset"))


def handler_called_in(frame: FrameType) -> tuple[Any, Any]:
    """The event and the handler that an engine is calling in this frame, or two Nones."""
    names = frame.f_locals if frame.f_code is Engine._fire_event.__code__ else {}
    return names.get("event_name"), names.get("func")


def sums_of(metric: Metric) -> tuple[Iterable[str], Any]:
    """The names of the attributes that a metric saves, and the device that it adds them up on."""
    return metric._state_dict_all_req_keys, metric._device


def own_state_of(metric: Metric) -> Any:
    """Its `state_dict`, with only this rank's part. Ignite's own makes a collective."""
    if type(metric).state_dict is not Metric.state_dict:
        return metric.state_dict()
    return {"__metric_state_per_rank": [metric._state_dict_per_rank()]}


def load_own_state(metric: Metric, state: Any, rank: int) -> None:
    """Ignite loads a list, such as `EpochMetric`'s outputs, only into one of the same length."""
    if type(metric).state_dict is not Metric.state_dict:
        metric.load_state_dict(state)
        return

    def fit(holder: Any, saved: Any) -> None:
        for name in holder._state_dict_all_req_keys if isinstance(holder, Metric) else ():
            present, own = vars(holder)[name], saved.get(name)
            if isinstance(present, list) and not any(isinstance(x, Metric) for x in present):
                present += [0] * (len(own) - len(present))
                del present[len(own) :]
            fit(present, own)

    (by_rank,) = state.values()
    fit(metric, own := by_rank[rank % len(by_rank)])
    metric._load_state_dict_per_rank(own)


def function_of(metric: Any) -> Any:
    """What a `Loss` metric computes. None for anything else."""
    return metric._loss_fn if isinstance(metric, Loss) else None


def needs_prediction_and_target(metric: Metric) -> bool:
    """Whether it is one of Ignite's own, and takes an engine's output for `(y_pred, y)`."""
    kind, transform = type(metric), metric._output_transform
    is_ignites = all(
        str(getattr(x, "__module__", "")).startswith("ignite.") for x in (kind, transform)
    )
    is_default = getattr(transform, "__name__", "") == "<lambda>"
    wants_pair = tuple(metric.required_output_keys or ())[:2] == ("y_pred", "y")
    return (
        is_ignites and is_default and wants_pair and kind.__name__ not in ("Frequency", "GpuInfo")
    )
