"""The moment before a batch, to go back to when memory runs out."""

from ignite_tb_ext._torch.rng import rng_state, set_rng_state
from ignite_tb_ext.engine.network import Network
from ignite_tb_ext.engine.stepper import Stepper
from ignite_tb_ext.state.snapshot import Snapshot


class RestorePoint:
    """RNG state, buffers, hidden state, event counts, and the gradients that have accumulated."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self._rng, self._counts = stepper, rng_state(), Network.state_dict(stepper)
        self._window = None if stepper.window.is_empty else stepper.window_state()
        self._model = Snapshot.of(stepper.model, stepper.task.loss_fn)

    def restore(self) -> None:
        stepper, window = self._stepper, self._stepper.window
        # What the weigher has found out stays: the ranks must not be asked again.
        Network.load_state_dict(stepper, self._counts)
        if stepper.latest_step is not None:
            step = stepper.latest_step
            step.output = step.loss = step.finish_backward = step.recompute = None
            step.penalties, step.given_weight = [], 1
        self._model.close()
        set_rng_state(self._rng)
        stepper.clear_gradients()
        stepper.load_window(self._window)
        window.is_retried = True
