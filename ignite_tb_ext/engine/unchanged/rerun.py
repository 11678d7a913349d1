"""Running a script's own step function again, with no update."""

from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager
from functools import partial
from typing import Any

from ignite.engine import Engine
from torch import Tensor

from ignite_tb_ext._compat.ignite_compat import step_function
from ignite_tb_ext._torch.hooks import unobserved
from ignite_tb_ext._torch.methods import Replaced, do_nothing
from ignite_tb_ext.engine.gradients import set_aside
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.replay import Reached, fresh_copy, silenced
from ignite_tb_ext.engine.step import Step
from ignite_tb_ext.engine.unchanged.forward import ForwardWatch, autocast_off, autocast_on
from ignite_tb_ext.engine.unchanged.interception import intercepting_backward
from ignite_tb_ext.engine.unchanged.parts import Parts
from ignite_tb_ext.engine.unchanged.passes import BackwardPass, set_gradients


class Rerun:
    """Repeats the iteration of a real step.

    Args:
        network: The step's.
        parts: Those of its engine.
        template: The real step.
    """

    def __init__(self, network: Network, parts: Parts, template: Step) -> None:
        self._network, self._parts, self._template = network, parts, template
        self._passes = 0

    def loss(self, context: AbstractContextManager[Any], batch: Any) -> tuple[Step, Tensor]:
        """The step on another batch, and its first loss. Those of later passes are `penalties`.

        The caller undoes what else the step function does.
        """
        step, losses = fresh_copy(self._template, None, None), []

        def keep(backward: BackwardPass) -> None:
            assert backward.loss is not None
            losses.append(backward.loss)
            if backward.number == step.passes[-1]:
                raise Reached

        with ExitStack() as stack:
            ForwardWatch(self._network.model).start(stack, lambda out: setattr(step, "output", out))
            stack.enter_context(context)
            self._run(batch, keep, do_nothing)
        step.penalties = losses[1:]
        return step, losses[0]

    def edited(self, batch: Any, true: dict[Tensor, Tensor]) -> dict[Tensor, Tensor]:
        """What the script makes of these gradients between its backward pass and update."""
        network, result = self._network, {}
        parameters = list(network.parameters.values())

        def put_in(backward: BackwardPass) -> None:
            backward.run([])
            if backward.number == self._template.passes[-1]:
                set_gradients([*parameters, *true], {p: g.clone() for p, g in true.items()})

        def take_out() -> None:
            if self._passes > self._template.passes[-1]:
                result.update({p: p.grad for p in parameters if p.grad is not None})
                raise Reached

        engine = network.require_engine()
        with (
            preserve_state(engine, step_function(engine)),
            network.replicas.unsynchronised(),
            unobserved(),
        ):
            self._run(batch, put_in, take_out)
        return result

    def _run(
        self, batch: Any, on_pass: Callable[[BackwardPass], None], on_update: Callable[[], None]
    ) -> None:
        engine, template = self._network.require_engine(), self._template

        def backward(real: Any, *args: Any, **kwargs: Any) -> None:
            found = BackwardPass(self._passes, None, real, args, kwargs)
            self._passes += 1
            with autocast_off(template):
                on_pass(found) if found.number in template.passes else found.run([])

        with (
            silenced(engine, batch),
            self._without_updates(engine, on_update),
            intercepting_backward(backward),
            autocast_on(template),
        ):
            engine.state.iteration = template.iteration
            try:
                step_function(engine)(engine, batch)
            except Reached:
                return
        raise LookupError(f"The step function made no pass of {template.name!r}.")

    @contextmanager
    def _without_updates(self, engine: Engine, on_update: Callable[[], None]) -> Iterator[None]:
        def update(optimizer: Any, *_: Any, **__: Any) -> None:
            if optimizer.param_groups is self._network.optimizers[0].param_groups:
                on_update()

        def through_scaler(real: Any, optimizer: Any, *_: Any, **__: Any) -> None:
            update(optimizer)

        with ExitStack() as stack:
            for network in networks(engine):
                stack.enter_context(set_aside(network.parameters.values()))
                if network is not self._network:
                    stack.enter_context(network.replicas.unsynchronised())
            own = (optimizer for network in networks(engine) for optimizer in network.optimizers)
            for optimizer in (*own, *self._parts.wrappers):
                stack.enter_context(Replaced(optimizer, "step", partial(update, optimizer)))
            for scaler in self._parts.scalers:
                stack.enter_context(Replaced(scaler, "scale", lambda real, outputs: outputs))
                stack.enter_context(Replaced(scaler, "step", through_scaler))
                stack.enter_context(Replaced(scaler, "unscale_"))
                stack.enter_context(Replaced(scaler, "update"))
            yield
