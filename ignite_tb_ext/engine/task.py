"""How an engine gets from a batch to a prediction and a loss."""

import weakref
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._torch.batches import Device, Keywords, call_model, inputs_and_target, to_device
from ignite_tb_ext._torch.devices import Weight
from ignite_tb_ext._torch.loss_functions import LossFn, is_torchs
from ignite_tb_ext._torch.modules import unwrap
from ignite_tb_ext._torch.outputs import first_item, logits_in, prediction_beside_loss
from ignite_tb_ext.core import StepEvents
from ignite_tb_ext.core.attachments import attachments

# Of each averaged copy of a model, the model. They are called in the same way.
ORIGINALS: weakref.WeakKeyDictionary[nn.Module, nn.Module] = weakref.WeakKeyDictionary()


@dataclass(frozen=True, eq=False)
class Task:
    """What the ready engines were told about their batches, for handlers that run the model.

    Give one to your own `Stepper`, and `ImageGrids`, `WeightAveraging`, `Mixup` and the doctor
    will call the model as your step function does. The fields are as for `create_trainer`.

    Attributes:
        latent_dim: Of a generator that is given noise, whose batches are real samples.
        conditional: Whether such a generator is also given the batch's labels.
        pass_targets: Whether the model is given the whole batch, and returns its loss.

    Examples:
        >>> task = Task.of(trainer)
        >>> inputs, target = task.split(next(iter(loader)))
        >>> task.loss_fn(task.predict(model, inputs), target).shape
        torch.Size([])
    """

    loss_fn: LossFn | None = None
    _: KW_ONLY
    device: Device = None
    non_blocking: bool = False
    prepare_batch: Callable[..., Any] | None = None
    model_fn: Callable[[nn.Module, Any], Any] = call_model
    model_transform: Callable[[Any], Any] = first_item
    batch_weight: Callable[[Any, Any], Weight] | None = None
    latent_dim: int | tuple[int, ...] | None = None
    conditional: bool = False
    pass_targets: bool = False

    @staticmethod
    def of(engine: Engine, model: nn.Module | None = None) -> "Task":
        """The task of an evaluator, or of a trainer's network with `model`, or of its only one.

        If the engine has not said, it is the default one.
        """
        attached: Any = attachments(engine)
        model = None if model is None else ORIGINALS.get(model, model)
        networks = (h for h in attached.handlers if StepEvents.UPDATE_COMPLETED in h.fires_events)
        tasks = [
            owner.task
            for owner in (attached, *networks)
            if isinstance(getattr(owner, "task", None), Task)
            and (model is None or unwrap(owner.model) is unwrap(model))
        ]
        return tasks[0] if len(tasks) == 1 else Task()

    def prepare(self, batch: Any) -> Any:
        """The batch after `prepare_batch`, or without one, on the device."""
        if self.prepare_batch is None:
            return to_device(batch, self.device, self.non_blocking)
        return self.prepare_batch(batch, device=self.device, non_blocking=self.non_blocking)

    def split(self, batch: Any) -> tuple[Any, Any]:
        """What the model is given, and the target, which is None if the batch has none.

        For a generator these are fresh noise, with the labels if it takes them, and the real
        samples.
        """
        inputs, target = inputs_and_target(self.prepare(batch), pass_targets=self.pass_targets)
        if self.latent_dim is None:
            return inputs, target
        real = inputs[0] if type(inputs) is tuple else inputs
        if not isinstance(real, Tensor) or not real.is_floating_point():
            raise TypeError(
                "A batch must be a float tensor of real samples, or a tuple that starts with one, "
                f"got {getattr(real, 'dtype', type(real).__name__)}. Convert it in prepare_batch."
            )
        if self.conditional and target is None:
            raise TypeError(
                "A conditional GAN needs batches (real, labels), and this one has no labels. Give "
                "the data labels, or leave conditional out."
            )
        noise = self.noise_for(real)
        return (noise, target) if self.conditional else noise, real

    def noise_for(self, real: Tensor, generator: torch.Generator | None = None) -> Tensor:
        size = self.latent_dim or 0
        shape = (len(real), *size) if isinstance(size, tuple) else (len(real), size)
        device = real.device if generator is None else generator.device
        return torch.randn(shape, generator=generator, device=device, dtype=real.dtype)

    def predict(self, model: nn.Module, inputs: Any) -> Any:
        return self.prediction_in(self.model_fn(model, inputs), inputs)

    def prediction_in(self, output: Any, inputs: Any) -> Any:
        """What `model_transform` makes of the model's output for these inputs."""
        if self.model_transform is not first_item:
            return self.model_transform(output)
        if type(output) is Tensor:
            return output
        if self.pass_targets or type(inputs) is Keywords:
            return prediction_beside_loss(output)
        # A loss function of the user's may want all of an output that has logits.
        return first_item(logits_in(output) if is_torchs(self.loss_fn) else output)
