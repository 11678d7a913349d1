"""Giving an engine an adapter for each network that its script trains, if a handler needs one."""

from collections.abc import Iterator
from contextlib import contextmanager

from ignite.engine import Engine

from ignite_tb_ext.core import Handler, StepEvents
from ignite_tb_ext.core.attachments import Attachments, attachments
from ignite_tb_ext.core.listeners import entries_of, listener_in, owner_of
from ignite_tb_ext.engine.network import Network, networks
from ignite_tb_ext.engine.unchanged.adapter import StepEventsAdapter
from ignite_tb_ext.engine.unchanged.parts import AmbiguousError, Found, Parts


def find_networks(engine: Engine) -> None:
    """Call this as a run starts. Networks that the user has named leave nothing to find."""
    attached = attachments(engine)
    earlier = [network for network in networks(engine) if network.is_found]
    is_named = any(h.names_network and not h.is_found for h in attached.handlers)
    found: list[Found] = []
    attached.ambiguity = None
    is_evaluator = attached.task is not None or attached.trainer(engine, with_followers=True)
    if not (is_evaluator or is_named) and _are_needed(engine):
        try:
            found = Parts(engine).networks()
        except AmbiguousError as error:
            attached.ambiguity = str(error)  # it is raised by the handlers that cannot do without
    if len(found) == len(earlier) and all(any(_is(n, f) for n in earlier) for f in found):
        return
    for network in earlier:
        network.detach(engine)
    for name, model, optimizers in found:
        adapter = StepEventsAdapter(model, optimizers, name)
        adapter.is_found = True
        adapter.attach(engine)


Attachments.search = staticmethod(find_networks)


@contextmanager
def with_networks(engine: Engine) -> Iterator[None]:
    """For a block, the engine has a handler that needs its networks."""
    (handler := _NeedsNetworks()).attach(engine)
    try:
        yield
    finally:
        handler.detach(engine)


class _NeedsNetworks(Handler):
    needs_networks = True


def _are_needed(engine: Engine) -> bool:
    if any(handler.needs_networks for handler in attachments(engine).handlers):
        return True
    entries = entries_of(engine)
    return any(
        not (isinstance(owner_of(entry), Network) or getattr(listener_in(entry), "optional", False))
        for event in StepEvents
        for entry in entries.get(event, ())
    )


def _is(network: Network, found: Found) -> bool:
    is_same = (network.name, network.optimizers) == (found.name, found.optimizers)
    return is_same and list(network.model.modules())[1:] == list(found.model.modules())[1:]
