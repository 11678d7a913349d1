"""An evaluation that nothing is decided by, as of a test set."""

from collections.abc import Iterable
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext._checks import checked_engine, checked_tag
from ignite_tb_ext._compat.torch_compat import unshared_loader
from ignite_tb_ext._distributed.groups import world_size
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._torch.loaders import is_dealt_out
from ignite_tb_ext.core import Run, RunEvents
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.links import announce
from ignite_tb_ext.engine.isolation.preserve import models_used_by, preserve_state, shared_losses
from ignite_tb_ext.engine.isolation.scratch import dry_evaluation
from ignite_tb_ext.engine.network import models_of
from ignite_tb_ext.engine.repeats import without_repeats
from ignite_tb_ext.observe.metrics_logger import MetricsLogger


def evaluate(evaluator: Engine, data: Iterable[Any], name: str = "test") -> dict[str, Any]:
    """Returns the evaluator's metrics on `data`, and logs them as `<name>/<metric>`.

    They go to the sinks of the evaluator's `MetricsLogger`s, such as `Monitor`'s, at the trainer's
    iteration. None of its other handlers runs, so no early stopping, schedule or best model is
    affected. Its `state.metrics` stay those of the last validation, and what its step collects
    for a handler is discarded. It is of the model as it is, not of an average. With several ranks,
    all must call it. If a handler of the evaluator's turns MC dropout on, that holds only after a
    validation; else turn it on before this call.

    Examples:
        >>> Monitor(sink, evaluator=evaluator).attach(trainer)
        >>> _ = trainer.run(loader)
        >>> list(evaluate(evaluator, loader, name="test"))
        ['loss']
        >>> [step for step, _ in sink.scalars["test/loss"]]
        [4]
    """
    checked_engine("evaluator", evaluator)
    if not isinstance(data, Iterable):
        raise TypeError(f"data must be a DataLoader or other batches, got {type(data).__name__}.")
    if checked_tag(name) == "train":
        raise ValueError("name='train' would write into the training curves. Pass 'train_eval'.")
    trainer = attachments(evaluator).trainer(evaluator, with_followers=True)
    models = [*models_used_by(evaluator), *(models_of(trainer).values() if trainer else ())]
    losses = shared_losses(trainer, [evaluator]) if trainer else []
    with preserve_state(*models, *losses, data, evaluation=True):
        if trainer is not None:  # its `ResetState` gives the model a fresh hidden state
            announce(trainer, RunEvents.STATE_PRESERVED)
        for model in models if is_dealt_out(data) and world_size() > 1 else ():
            Replicas(model).take_first_ranks_buffers()
        with without_repeats(evaluator, data) as trimmed:
            metrics = dry_evaluation(evaluator, unshared_loader(trimmed), is_asked_for=True)
    if not metrics:
        raise ValueError(
            "The evaluator has given no metric. evaluate runs only its step and Ignite's metrics: "
            "attach yours as a Metric, or call evaluator.run(data) to have all its handlers run."
        )
    for logger in Run(evaluator).handlers(MetricsLogger):
        if logger.trainer in (None, trainer):
            logger.log(evaluator, metrics, name)
            logger.sink.flush()
    return metrics
