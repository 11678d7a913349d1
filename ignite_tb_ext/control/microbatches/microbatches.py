"""Splitting each batch inside its iteration."""

import gc
import math
from collections.abc import Mapping
from itertools import pairwise
from typing import Any, Literal

from ignite.engine import Engine
from torch import nn

from ignite_tb_ext._checks import positive_int
from ignite_tb_ext._compat.torch_compat import all_modules
from ignite_tb_ext._torch.devices import as_precise, is_out_of_memory, release_cached_memory
from ignite_tb_ext._torch.hooks import Hooks
from ignite_tb_ext._torch.modules import resettable, time_first_layers
from ignite_tb_ext._torch.nested import map_tensors, tensors_in
from ignite_tb_ext._torch.samples import batch_size, cut_batch, joined_batches
from ignite_tb_ext.control.microbatches.gradient_cache import GradientCache, refuse_batch_norm
from ignite_tb_ext.control.microbatches.restore_point import RestorePoint
from ignite_tb_ext.control.reset_state import ResetState
from ignite_tb_ext.core import Run
from ignite_tb_ext.engine.charted import THE_LOSS, combined
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.engine.trainer import Splitter, train_on
from ignite_tb_ext.engine.weigher import NoWeightError
from ignite_tb_ext.state.walk import module_state


class Microbatches(Splitter):
    """Splits each batch into micro-batches inside its iteration, and adds their gradients up.

    Only one micro-batch's activations are alive at a time. Unlike under `GradientAccumulation`, an
    iteration is still an update, so schedulers, metrics and `train/loss` see whole batches. Batches
    are cut along the first dimension of their tensors. The first three `StepEvents` fire for each
    micro-batch, and batch norm takes its statistics from each.

    Args:
        size: The most samples in a micro-batch. With `"auto"` it starts with whole batches. On an
            out-of-memory error it halves the size for good, and tries the batch again with
            gradients, buffers and RNG state put back.
        gradient_cache: Use the gradient cache from the start. It is turned on by itself for a loss
            that compares samples, such as a contrastive, Dice or Cox loss. `loss_fn` then gets the
            outputs for the whole batch, and each micro-batch is run a second time to take its part
            of their gradient (Gao et al. 2021). Events fire once.
        only: The name of the one network to act on.

    Attributes:
        current_size: The size in use. With `"auto"`, None until memory has run out.

    Notes:
        - Batch norm and `Mixup` see only the samples of one micro-batch. A model must not carry a
          hidden state for each row from batch to batch, and under `ResetState` is refused if it
          does. Under DDP, the gradient cache compares the samples of one rank, as the plain step
          does.
        - When a batch is retried, the first three step events fire again, beginning with a `Step`
          whose `is_retry` is true.
        - It refuses a batch whose first dimension a recurrent or attention layer takes for time.
        - The gradient cache refuses a model that computes its own loss, randomness that does not
          come from the global generators, and an output that is not one row for each sample, unless
          it is a scalar that is the same for all. If you have asked for the cache, it also refuses
          batch norm in train mode.
        - FSDP2, tensor parallelism, `SyncBatchNorm` and DDP's `static_graph` need every rank to
          make the same number of passes. With any of them, `"auto"` is refused on several ranks,
          and so is a batch that has fewer samples on some rank than there are passes.
        - With `"auto"` it keeps a copy of the buffers, and inside an open window one of the
          gradients, on the CPU if the device lacks the room. The gradient cache takes two copies of
          the whole batch's outputs and their gradient, and its checks wait for the device on the
          first batch.

    Examples:
        >>> Microbatches(3).attach(trainer)
        >>> sizes = []
        >>> _ = model.register_forward_pre_hook(lambda _, inputs: sizes.append(len(inputs[0])))
        >>> trainer.run([next(iter(loader))]).iteration, sizes
        (1, [3, 3, 2])
    """

    def __init__(
        self, size: int | Literal["auto"], *, gradient_cache: bool = False, only: str | None = None
    ) -> None:
        super().__init__(only=only)
        if isinstance(size, str) and size != "auto":
            raise ValueError(f"size must be a number of samples, or 'auto', got {size!r}.")
        self.size = size
        self.current_size = None if size == "auto" else positive_int("size", size)
        self.gradient_cache = gradient_cache
        self._in_step = False  # whether all ranks must make the same number of passes
        self._is_checked = self._needs_cache = False

    def check(self, engine: Engine) -> None:
        super().check(engine)
        (stepper,) = self.steppers(engine)
        if self.gradient_cache and stepper.task.loss_fn is None:
            raise ValueError(
                "gradient_cache needs the loss apart from the model, to give it the whole batch's "
                "outputs. Have the model return its outputs, and pass loss_fn to create_trainer."
            )
        replicas, modules = stepper.replicas, list(stepper.model.modules())
        is_synced = replicas.count > 1 and any(isinstance(m, nn.SyncBatchNorm) for m in modules)
        self._in_step = is_synced or replicas.sharded or replicas.averages_each_batch
        if self.size == "auto" and self._in_step and replicas.everyone.size > 1:
            raise ValueError(
                "Microbatches('auto') cannot try a batch again under FSDP2, tensor parallelism, "
                "SyncBatchNorm or a static graph: the other ranks would wait. Pass a number."
            )
        self._is_checked = False

    def state_dict(self) -> dict[str, Any]:
        return {"size": self.current_size, "cache": self._needs_cache}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self._needs_cache = state.get("cache", False)
        if self.size == "auto":
            self.current_size = state["size"]

    def train_on(
        self, stepper: Stepper, inputs: Any, target: Any, with_prediction: bool
    ) -> tuple[Step, Any]:
        samples, window = batch_size((inputs, target)), stepper.window
        if samples is None:
            raise TypeError(
                "Microbatches finds no tensor in this batch to cut. Make it of tensors, in tuples "
                "and dicts; or use smaller batches with GradientAccumulation."
            )
        stepper.replicas.broadcast_buffers_now()
        try:
            result = None
            while result is None:
                result = self._attempt(stepper, (inputs, target), samples, with_prediction)
                if result is None:  # only now has the exception let go of the activations
                    gc.collect()
                    release_cached_memory()
            window.batches += 1
            if window.batches >= window.size:
                stepper.close_window()
                stepper.replicas.broadcast_buffers_next()
        except BaseException:
            if not window.batches:
                window.discard()
            raise
        finally:
            window.parts = 0
            stepper.weigher.splits = stepper.weigher.has_remedy = False
        return result

    def _attempt(
        self, stepper: Stepper, batch: tuple[Any, Any], samples: int, with_prediction: bool
    ) -> tuple[Step, Any] | None:
        """The batch's step and prediction; or None, with all as before, to try it again."""
        size = min(self.current_size or samples, samples)
        edges, weigher = self._edges(stepper, samples, size), stepper.weigher
        uses_cache = self.gradient_cache or self._needs_cache
        weigher.splits = not uses_cache and (len(edges) > 2 or stepper.replicas.count > 1)
        weigher.has_remedy = weigher.splits and weigher.may_check and bool(stepper.task.loss_fn)
        may_shrink = self.size == "auto" and size > 1
        before = RestorePoint(stepper) if may_shrink or weigher.has_remedy else None
        try:
            with Hooks() as hooks:
                if not self._is_checked and len(edges) > 2:
                    _refuse_cuts_through_time(stepper.model, edges, hooks)
                if uses_cache:
                    stepper.window.parts = 1
                    if self.gradient_cache and len(edges) > 2:
                        refuse_batch_norm(stepper.model)
                    verify = not self._is_checked
                    cache = GradientCache(stepper, edges, verify=verify, in_step=self._in_step)
                    result = train_on(stepper, *batch, cache.forward)
                else:
                    result = _train_on_parts(stepper, batch, edges, with_prediction)
        except NoWeightError:
            if before is None or not weigher.has_remedy:
                raise
            before.restore()
            self._needs_cache, self._is_checked = True, False
            self.require_engine().logger.info("This loss needs the gradient cache.")
            return None
        except (RuntimeError, MemoryError) as error:
            if before is None or not may_shrink or not is_out_of_memory(error):
                raise
            before.restore()
            self.current_size = math.ceil(size / 2)
            logger = self.require_engine().logger
            logger.info(f"Out of memory. Micro-batches now have {self.current_size} samples.")
            return None
        if not self._is_checked and len(edges) > 2:
            _refuse_hidden_state(stepper, edges[-1] - edges[-2])
            self._is_checked = True
        return result

    def _edges(self, stepper: Stepper, samples: int, size: int) -> list[int]:
        """Where each micro-batch starts, and where the last one ends."""
        edges = [*range(0, samples, size or 1), samples] if samples else [0, 0]
        if size > 2 and samples > size and samples % size == 1:
            edges[-2] -= 1  # one sample is too few for batch norm, and for `squeeze()`
        if not self._in_step:
            return edges
        found = stepper.replicas.everyone.gathered((len(edges) - 1, samples))
        count, fewest = max(parts for parts, _ in found), min(total for _, total in found)
        if fewest < count:
            raise ValueError(
                f"Each rank must make {count} passes for this batch, but one has only {fewest} "
                "samples. Give the ranks batches of about one size."
            )
        return edges if len(edges) > count else [at * samples // count for at in range(count + 1)]


def _train_on_parts(
    stepper: Stepper, batch: tuple[Any, Any], edges: list[int], with_prediction: bool
) -> tuple[Step, Any]:
    """The last micro-batch's `Step` is made to stand for the whole batch."""
    stepper.window.parts, steps, predictions = len(edges) - 1, [], []
    if len(edges) == 2:
        return train_on(stepper, *batch)
    for start, stop in pairwise(edges):
        step, prediction = train_on(stepper, *cut_batch(batch, edges[-1], start, stop))
        steps.append(step)
        if with_prediction:  # a copy: a CUDA graph writes the next one into the same memory
            predictions.append(map_tensors(prediction, lambda part: part.detach().clone()))
        step.given_weight, step.output, prediction = step.weight, None, None
    passes = stepper.window.entries[-len(steps) :]
    step.loss_terms = numbers = combined(passes)
    # Their entries have the weights that were used in the end. A sum's have none.
    weights = (
        s.weight if e[0].weight is None else e[0].weight for s, e in zip(steps, passes, strict=True)
    )
    step.loss, step.given_weight = numbers.pop(THE_LOSS), sum(map(as_precise, weights))
    (step.inputs, step.target), step.loss_fn = batch, stepper.task.loss_fn
    return step, joined_batches(predictions, edges) if with_prediction else None


def _refuse_hidden_state(stepper: Stepper, rows: int) -> None:
    """Call this after a micro-batch of so many rows."""
    resets = Run(stepper.require_engine()).handlers(ResetState)
    is_reset = any(handler.acts_on(stepper.name) for handler in resets)
    layers = all_modules(resettable(stepper.model)) if is_reset else []
    kept = tensors_in([module_state(layer) for layer in layers])
    if any(x.ndim > 1 and rows in x.shape[:-1] for x in kept):
        raise ValueError(
            "The model carries a hidden state for each row from batch to batch, and a "
            "micro-batch would get that of other rows. Use smaller batches, with "
            "GradientAccumulation."
        )


def _refuse_cuts_through_time(model: nn.Module, edges: list[int], hooks: Hooks) -> None:
    """Sequence-first tensors agree in their first dimension too, so only the layers can tell."""
    sizes = {stop - start for start, stop in pairwise(edges)}

    def look(layer: nn.Module, arguments: tuple[Any, ...]) -> None:
        shape: Any = getattr(next(iter(arguments), None), "shape", ())
        if len(shape) == 3 and shape[0] in sizes and shape[1] not in sizes:
            raise ValueError(
                f"Microbatches cuts along the first dimension, but the model's "
                f"{type(layer).__name__} takes that for time. Make the batches batch-first."
            )

    for layer in time_first_layers(model):
        hooks.add(layer.register_forward_pre_hook(look))
