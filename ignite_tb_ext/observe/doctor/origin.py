"""Tracing NaN or infinity to where it began, by replaying a batch on weights that were finite."""

from collections import deque

import torch
from ignite.engine import Engine
from torch import Tensor, nn

from ignite_tb_ext._torch.distributed import gathered, is_sharded, rank, world_size
from ignite_tb_ext._torch.modules import named_parameters
from ignite_tb_ext._torch.nested import tensors_in
from ignite_tb_ext.engine.isolation.preserve import preserve_state
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.observe.doctor.replay import (
    GRADIENT,
    INPUT,
    UNKNOWN,
    Given,
    Replay,
    any_non_finite,
)
from ignite_tb_ext.observe.doctor.signals import Origin, Signals

_OPEN_WINDOW = 16  # batches that outlast an examination, since their update may be yet to come
_MOST_REPLAYS = 64


class Tracer:
    """Holds on to the batches since the last clean examination, and to the weights from then.

    Neither takes more than `max_bytes`, except that the latest batch is always there.
    """

    def __init__(self, max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._kept: deque[tuple[int, dict[str, Given], int]] = deque()
        self._bytes = 0
        self._weights: dict[Tensor, Tensor] = {}
        self._weights_from = 0

    def keep_batch(self, engine: Engine) -> None:
        """No tensor work: only references."""
        iteration, given = engine.state.iteration, {}
        for network in networks(engine):
            step = network.latest_step
            if step is not None and step.iteration == iteration and step.inputs is not None:
                given[network.name] = Given(
                    step.inputs, step.target, step.loss_fn, step.autocast_dtype, step.window_size
                )
            else:
                window = 1 if step is None else step.window_size
                given[network.name] = Given(engine.state.batch, window=window)
        given = given or {"": Given(engine.state.batch)}
        size = 1024 + sum(t.numel() * t.element_size() for t in tensors_in(list(given.values())))
        self._kept.append((iteration, given, size))
        self._bytes += size
        while self._bytes > self._max_bytes and len(self._kept) > 1:
            self._bytes -= self._kept.popleft()[2]

    def all_is_well(self, engine: Engine) -> None:
        """Copy the weights, and let go of the batches whose gradients are in them."""
        tensors = _tensors_of(engine)
        size = sum(each.numel() * each.element_size() for each in tensors)
        fits = size <= self._max_bytes and not any(map(is_sharded, tensors))
        self._weights = {each: self._copy(each) for each in tensors} if fits else {}
        self._weights_from = engine.state.iteration
        while len(self._kept) > _OPEN_WINDOW:
            self._bytes -= self._kept.popleft()[2]

    def explain(
        self,
        engine: Engine,
        signals: Signals,
        signs: list[tuple[int | None, str]],
        *,
        overflow: int | None,
    ) -> Origin | None:
        """Where the trouble began, if there is any. All ranks must call this, and get the same.

        Args:
            engine: The trainer.
            signals: For the networks' names.
            signs: When, if ever, something was not finite, and what.
            overflow: When an update with a loss scale was dropped; it may be no more than that.
        """
        reports = gathered((signs, overflow, has_non_finite_weights(engine)))
        seen = [(at, what) for each in reports for at, what in each[0] if at is not None]
        overflows = [each[1] for each in reports if each[1] is not None]
        in_weights = any(each[2] for each in reports)
        if not seen and not in_weights:
            return self._trace(engine, signals, min(overflows), False, True) if overflows else None
        # `torch.where` and the like can hide non-finite weights from the loss.
        at, what = min(seen, key=lambda sign: sign[0], default=(signals.iteration, "A weight"))
        origin = self._trace(engine, signals, at, in_weights, bool(seen))
        return origin or self._untraced(engine, signals, at, what, bool(seen))

    def _trace(
        self, engine: Engine, signals: Signals, iteration: int, in_weights: bool, at_once: bool
    ) -> Origin | None:
        """The origin of what showed at `iteration`: `at_once`, or maybe long after."""
        kept = {at: given for at, given, _ in self._kept if at <= iteration}
        window = max((each.window for given in kept.values() for each in given.values()), default=1)
        # The batches of this window are suspects, and if it reached the weights, those of the last.
        earliest = (iteration + (not in_weights) if at_once else self._weights_from + 2) - window
        found = [each for part in gathered(_in_batches(kept, earliest)) for each in part]
        can_replay = not any(map(is_sharded, _tensors_of(engine))) and (
            self._weights or not in_weights
        )
        # A replay may make collectives, so all ranks replay the same batches.
        suspects = set(kept).intersection(*gathered(list(kept) if can_replay else []))
        for at in sorted(at for at in suspects if at >= earliest)[-_MOST_REPLAYS:]:
            if found and min(found).iteration <= at:
                break
            here = []
            for network in networks(engine):
                seen = self._replay(engine, network, kept[at].get(network.name), in_weights)
                # An earlier batch's loss was finite, so only its gradient can be to blame.
                if seen and (at == iteration or seen[0] == GRADIENT or not signals.losses):
                    where = signals.networks[network.name].where(seen[1])
                    here.append(Origin(at, seen[0], where, seen[2]))
            found += [each for part in gathered(here) for each in part]
        return min(found, default=None)

    def _untraced(
        self, engine: Engine, signals: Signals, iteration: int, what: str, at_once: bool
    ) -> Origin:
        """What can still be told when no replay has shown it."""
        named = [
            signals.networks[network.name].where(name)
            for network in networks(engine)
            for name, each in named_parameters(network.model).items()
            if not nn.parameter.is_lazy(each) and any_non_finite([each])
        ]
        evidence = f"{what} is not finite, and no replay could show where that began."
        if at_once and any(at == iteration for at, _, _ in self._kept):
            evidence += " The batch was not the cause."
        trainable = sum(len(each.dimensions) for each in signals.networks.values())
        if len(named) >= max(trainable, 2):  # the first of all is no clue
            evidence += " By now all the trainable weights contain NaN or Inf."
        elif named:
            evidence += (
                f" By now {len(named)} weight tensors contain NaN or Inf, first {named[0]!r}."
            )
        where = named[0] if len(named) == 1 else next(iter(signals.networks), "model")
        return gathered(Origin(iteration, UNKNOWN, where, evidence))[0]

    def _copy(self, tensor: Tensor) -> Tensor:
        """Into the last copy's memory, if that fits: fresh memory pays for page faults."""
        old = self._weights.get(tensor)
        form = tensor.shape, tensor.dtype, tensor.device
        if old is None or (old.shape, old.dtype, old.device) != form:
            return tensor.detach().clone()
        return old.copy_(tensor.detach())

    def _replay(
        self, engine: Engine, network: Network, given: Given | None, in_weights: bool
    ) -> tuple[int, str, str] | None:
        if given is None:
            return None
        try:
            with (
                preserve_state(engine, network.model),
                torch.compiler.set_stance("force_eager"),
                torch.enable_grad(),
            ):
                seen = Replay(network, given).run(self._weights if in_weights else {})
        except Exception:  # a step function of the user's own may call the model in any way
            return None
        if seen is None or not in_weights:
            return seen
        note = f" (Seen in a replay on the weights of iteration {self._weights_from}.)"
        return seen[0], seen[1], seen[2] + note


def _in_batches(kept: dict[int, dict[str, Given]], earliest: int) -> list[Origin]:
    on_rank = f" on rank {rank()}" if world_size() > 1 else ""
    found = [
        (at, part)
        for at, given in kept.items()
        for each in given.values()
        for part, values in (("data", each.inputs), ("target", each.target))
        if any_non_finite(tensors_in(values))
    ]
    # What earlier batches had without harm is meant: a mask, or a missing value.
    meant = {part for at, part in found if at < earliest}
    return [
        Origin(at, INPUT, "input", f"It is already in the batch's {part}{on_rank}.")
        for at, part in found
        if part not in meant
    ]


def _tensors_of(engine: Engine) -> list[Tensor]:
    models = [network.model for network in networks(engine)]
    found = dict.fromkeys(t for model in models for t in (*model.parameters(), *model.buffers()))
    return [each for each in found if not nn.parameter.is_lazy(each) and not each.is_sparse]


def has_non_finite_weights(engine: Engine) -> bool:
    """Buffers do not count, nor does minus infinity: a mask may hold it on purpose."""
    weights = (each for each in _tensors_of(engine) if isinstance(each, nn.Parameter))
    return any_non_finite(weights, but_masks=True)
