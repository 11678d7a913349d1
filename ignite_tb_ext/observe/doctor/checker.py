"""Running the checks for causes, and keeping what they have found and noted."""

from collections import defaultdict
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from dataclasses import astuple
from typing import Any

import torch

from ignite_tb_ext._torch.lockstep import refusing_collectives
from ignite_tb_ext.observe.doctor.digest import Digest
from ignite_tb_ext.observe.doctor.evidence import CannotRunError, Check, Evidence, Occasion, Sign
from ignite_tb_ext.observe.doctor.rule import Finding
from ignite_tb_ext.observe.doctor.signals import as_state

_NOT_YET: dict[Occasion, str] = {
    **dict.fromkeys(("step", "order", "probe"), "no step has been watched yet"),
    **dict.fromkeys(
        ("evaluated step", "evaluation"),
        "no evaluation has been watched; it takes Validate or evaluator=",
    ),
}


class Checker:
    """One run's checks. One that raises is turned off, and says so in `cannot_run`.

    Attributes:
        found: The findings that are yet to be given.
        memory: What the checks keep from one turn to the next.
        training: The digest of the early training batches.
    """

    def __init__(self, checks: Iterable[Check]) -> None:
        self._checks = {f"{check.look.__name__} {check.occasion}": check for check in checks}
        self._names: dict[Occasion, list[str]] = defaultdict(list)
        for name, check in self._checks.items():
            self._names[check.occasion].append(name)
        self._obstacles = {
            name: _NOT_YET[check.occasion]
            for name, check in self._checks.items()
            if check.occasion in _NOT_YET
        }
        self._failed: set[str] = set()
        self.found: list[Finding] = []
        self.memory: dict[str, Any] = {}
        self.training = Digest()

    @property
    def cannot_run(self) -> dict[str, str]:
        ordered = sorted(self._obstacles, key=self._failed.__contains__)  # a failure is not hidden
        return {self._checks[name].code: self._obstacles[name] for name in ordered}

    def run(self, evidence: Evidence, occasion: Occasion) -> None:
        # Even a slice of a sharded tensor is a collective, which the other ranks may not come to.
        is_sharded = any(network.replicas.sharded for network in evidence.networks)
        with torch.no_grad(), refusing_collectives() if is_sharded else nullcontext():
            for name in self._names[occasion]:
                for sign in () if name in self._failed else self._signs_of(name, evidence):
                    if evidence.is_first_for(sign):
                        code = self._checks[name].code
                        self.found.append(sign.as_finding(code, evidence.iteration))

    def state_dict(self) -> dict[str, Any]:
        """Without digests, which hold samples, and hashes from which simple ones can be found."""
        return {
            "found": [astuple(finding) for finding in self.found],
            "memory": as_state(self.memory),
            "obstacles": dict(self._obstacles),
        }

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        self.found = [Finding(*fields) for fields in state["found"]]
        self.memory = as_state(state["memory"])
        self.training = Digest()
        self._obstacles = {n: why for n, why in state["obstacles"].items() if n in self._checks}

    def _signs_of(self, name: str, evidence: Evidence) -> list[Sign]:
        try:
            signs = list(self._checks[name].look(evidence))
        except CannotRunError as obstacle:
            self._obstacles[name] = str(obstacle)
        except Exception as error:
            self._failed.add(name)
            detail = f"{type(error).__name__}: {error}".partition("\n")[0]
            self._obstacles[name] = f"it raised {detail.rstrip('. :')}"
        else:
            self._obstacles.pop(name, None)
            return signs
        return []
