"""Which ranks an engine's values are added up over, and whether they all take part."""

import math
import weakref
from collections.abc import Iterable, Sized
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

from ignite.engine import Engine
from ignite.metrics import Metric, MetricsLambda

from ignite_tb_ext._compat.torch_compat import allows_uneven_inputs
from ignite_tb_ext._distributed.groups import ALONE, Group, rank, world_size
from ignite_tb_ext._distributed.lockstep import ATTACH_EVERYWHERE, RankBarrier, barrier_of, runs_of
from ignite_tb_ext._distributed.replicas import Replicas
from ignite_tb_ext._torch.loaders import is_dealt_out
from ignite_tb_ext._torch.users_code import is_users
from ignite_tb_ext.core import Handler, Run
from ignite_tb_ext.core.attachments import attachments
from ignite_tb_ext.core.listeners import owners_of
from ignite_tb_ext.engine.network import Network, models_of, networks


def data_ranks(engine: Engine) -> Group:
    """The ranks whose batches differ. Without a wrapper or a mesh to say so, all of them."""
    replicas = _replicas_of(engine)
    return Group.world() if replicas is None else replicas.data


def model_ranks(engine: Engine) -> Group:
    """The ranks that run the engine's model together."""
    replicas = _replicas_of(engine)
    return Group.world() if replicas is None else replicas.everyone


def with_all_ranks(handler: Handler, engine: Engine, step: int) -> AbstractContextManager[None]:
    """Have each of this library's collectives in the block made by all of its ranks, or by none."""
    if world_size() == 1:
        return nullcontext()
    barrier = barrier_of(handler)
    barrier.grace_factor = partial(_grace_factor, weakref.ref(engine))
    return barrier.at(step)


def require_on_all(handler: Handler, engine: Engine, ranks: Group) -> None:
    """Raise unless all of these ranks have the handler."""
    for axis in ranks.axes:
        run = runs_of(rank()) if attachments(engine).starting else None
        barrier_of(handler).require(axis, before_run=run)


def require_evaluation_on_all(handler: Handler, ranks: Group) -> None:
    """Raise unless all of these ranks start the evaluation that the handler goes by."""
    for axis in ranks.axes:
        barrier_of(handler).require_evaluation(axis)


def require_call_on_all(name: str, trained: Iterable[Network]) -> None:
    """Raise unless all ranks of these networks have called the function that is to train them."""
    for network in trained:
        for axis in network.replicas.everyone.axes:
            try:
                RankBarrier(name, None).require(axis, before_run=runs_of(rank()) + 1)
            except RuntimeError as error:
                raise RuntimeError(
                    f"{name} trains the model, which needs all of its ranks, and not all have "
                    "called it. Call it on every rank, with no `if rank == 0`."
                ) from error


def refuse_uneven_join(network: Network, engine: Engine) -> None:
    """Raise if `Join` may end a rank's run early: it stands in for DDP's collectives only."""
    ranks, state = network.replicas.everyone, engine.state
    if ranks.size == 1 or not any(map(allows_uneven_inputs, network.model.modules())):
        return
    if not all(map(barrier_of(network).is_complete, ranks.axes)):
        return  # then the handlers wait for no other rank
    found = ranks.gathered((state.epoch_length, state.max_epochs, state.max_iters))
    if len(set(found)) > 1 or state.epoch_length is None:
        raise ValueError(
            "Under DDP's join(), the handlers would wait for ever for a rank that has run out of "
            f"batches, and the ranks' epoch lengths are {[length for length, *_ in found]}. Pass "
            "the same epoch_length= and max_epochs= to run() on every rank."
        )


def while_rank_zero_works(handler: Handler) -> AbstractContextManager[None]:
    """Have the other ranks wait for work on rank 0 that may outlast a collective's timeout."""
    return barrier_of(handler).while_rank_zero_works() if world_size() > 1 else nullcontext()


def require_even_evaluation(handler: Handler, evaluator: Engine, data: Iterable[Any]) -> Group:
    """The ranks that evaluate together. Raises if one would be left waiting in a collective."""
    if world_size() == 1:
        return ALONE
    models = list(map(Replicas, models_of(evaluator).values()))
    is_sharded = any(replicas.sharded for replicas in models)
    if is_dealt_out(data) or any(map(_reduces_over_ranks, owners_of(evaluator, Metric))):
        group = Group.world()  # which is what Ignite's metrics reduce over
    else:
        group = model_ranks(evaluator) if any(m.forward_is_collective for m in models) else ALONE
    if _replicas_of(evaluator) is None:  # then no step has shown that the others have begun
        require_on_all(handler, evaluator, group)
    if not all(map(barrier_of(handler).is_complete, group.axes)):
        raise RuntimeError(
            f"{type(handler).__name__} is not attached on every rank, but its evaluator needs them "
            f"all, for its metrics or its model's forward pass. {ATTACH_EVERYWHERE}."
        )
    found = group.gathered((rank(), len(data) if isinstance(data, Sized) else None))
    lengths = {number: length for number, length in found if length is not None}
    if len(found) > 1 and 0 in lengths.values():
        raise ValueError(
            f"Rank {min(lengths, key=lengths.__getitem__)} has no validation batch, and the others "
            "would wait for it. Use a DistributedSampler without drop_last, which gives each some."
        )
    if is_sharded and len(set(lengths.values())) > 1:
        raise ValueError(
            f"The ranks have from {min(lengths.values())} to {max(lengths.values())} validation "
            "batches, but a sharded model needs all ranks for each. Use a DistributedSampler."
        )
    return group


def _reduces_over_ranks(metric: Metric) -> bool:
    """A library's metric does, and one of the user's under Ignite's `sync_all_reduce`."""
    is_wrapped = getattr(metric.compute, "__globals__", {}).get("__name__") == Metric.__module__
    return not isinstance(metric, MetricsLambda) and (is_wrapped or not is_users(metric.compute))


def _grace_factor(reference: "weakref.ref[Engine]") -> float:
    """Ranks that train one model have all begun the run. Others may be any distance apart."""
    engine = reference()
    assert engine is not None
    attached = attachments(engine)
    trains = attached.has_updated or any(handler.implies_trainer for handler in attached.handlers)
    if not trains and not attached.is_nested:
        return math.inf
    return 4 if _replicas_of(engine) is None else 1


def _replicas_of(engine: Engine) -> Replicas | None:
    """The replicas of the engine's model; for an evaluator of a bare one, its trainer's."""
    if world_size() == 1:
        return None
    found = [network.replicas for network in networks(engine)]
    found = found or list(map(Replicas, models_of(engine).values()))
    shared = next((replicas for replicas in found if replicas.everyone.size > 1), None)
    trainer = Run(engine).trainer
    return shared if shared is not None or trainer is None else _replicas_of(trainer)
