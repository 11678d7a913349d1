"""What a rule is, and what it finds."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

from ignite_tb_ext._checks import positive_number
from ignite_tb_ext.doctor.live_signals import Occasion
from ignite_tb_ext.doctor.signals import Signals
from ignite_tb_ext.views.html import html_table


@dataclass(frozen=True)
class Finding:
    """One thing that is wrong with a run.

    Attributes:
        code: The rule's, such as `"dead_units"`.
        iteration: When it happened, if it happened at once; else when it became clear.
        where: The module or parameter to blame; else the network's name, `"input"` or `"data"`.
        message: What is wrong, the evidence, and what to try.
        advice: The end of `message` that says what to try. If a cause of this finding is found, a
            pointer to that goes before it.
        harmless: Whether it is true but probably meant. It is then only a note.
        line: The `file:line` of your code that shows it, if any does.

    Notes:
        - A finding's `where` is a module or a parameter, with the network's name in front if there
          are several (`critic.head`). Otherwise it is the network, `loss`, `step`, `input`, `data`,
          or `outside_model` for an optimizer's tensors that are not the model's. The message has
          your file and line, if a call from your own code shows the bug.
    """

    code: str
    iteration: int
    where: str
    message: str
    advice: str = field(default="", repr=False, compare=False)
    harmless: bool = field(default=False, repr=False)
    line: str | None = field(default=None, repr=False, compare=False)

    @classmethod
    def of(
        cls, where: str, seen: str, advice: str = "", line: str | None = None, **fields: Any
    ) -> "Finding":
        """A finding whose code, and unless it is given its `iteration`, the doctor fills in."""
        seen = f"{seen.removesuffix('.')} ({line})." if line else seen
        finding = cls("", 0, where, f"{seen} {advice}".strip(), advice, line=line)
        return replace(finding, **fields)

    def __str__(self) -> str:
        return f"{self.code} in {self.where!r} at iteration {self.iteration}: {self.message}"

    def _repr_html_(self) -> str:
        return findings_table([self])


class Rule:
    """Looks for one kind of trouble. A subclass sets `code`, and implements `examine`.

    A rule may yield the same finding at every examination: the doctor gives each `(code, where)`
    once. If it raises, that is one warning, and the other rules go on.

    Attributes:
        occasions: When to examine. Besides `"examination"`, these are `"step"`, `"order"`,
            `"probe"`, `"evaluated step"`, `"evaluation"` and `"data"`: see the manual.

    Notes:
        - A rule may run the model, which has no side effects. What it must remember goes into the
          dict `signals.memory.own`. That is saved in checkpoints, so it takes only dicts, lists,
          tuples, strings, numbers and tensors, and should hold no sample.

    Examples:
        >>> class LargeGradient(Rule):
        ...     code = "large_gradient"
        ...     def examine(self, signals):
        ...         for network in signals.networks.values():
        ...             for iteration, update in network.updates[-1:]:
        ...                 for name, norm in update.gradient_norms.items():
        ...                     if norm > 100:
        ...                         advice = f"Its gradient's norm is {norm:.3g}. Clip it."
        ...                         yield Finding(self.code, iteration, network.where(name), advice)
        >>> doctor = Doctor(every=2, rules=[LargeGradient()], ignore="data_scale")
        >>> doctor.attach(trainer)
        >>> _ = trainer.run([(1000 * x, y) for x, y in loader])
        >>> [(finding.code, finding.where) for finding in doctor.findings]
        [('large_gradient', 'weight')]
    """

    code: str
    occasions: tuple[Occasion, ...] = ("examination",)

    def examine(self, signals: Signals) -> Iterable[Finding]:
        """What is wrong, as far as `signals` tell."""
        raise NotImplementedError

    def obstacle(self, signals: Signals) -> str | None:
        """Why this rule is blind, wholly or in part, where it applies. Only for the report."""
        return None

    def __repr__(self) -> str:
        shown = (f"{name}={value!r}" for name, value in vars(self).items() if name[0] != "_")
        return f"{type(self).__name__}({', '.join(shown)})"


Examine = Callable[[Signals], Iterable[Finding] | None]


@dataclass(eq=False, repr=False)
class FunctionRule(Rule):
    """A rule that has no thresholds. Several may share a code.

    Attributes:
        serves: The other codes whose rules read what it notes. It runs for them if its own is not
            wanted, and then `is_silent`.
    """

    function: Examine
    code: str
    serves: tuple[str, ...] = ()
    occasions: tuple[Occasion, ...] = ()
    is_silent: bool = False

    def examine(self, signals: Signals) -> Iterable[Finding]:
        return [finding for finding in self.function(signals) or () if not self.is_silent]


def rule(
    code: str, *occasions: Occasion, serves: tuple[str, ...] = ()
) -> Callable[[Examine], Rule]:
    """Makes a rule of a function."""
    return partial(FunctionRule, code=code, occasions=occasions, serves=serves)


def findings_table(findings: Iterable[Finding], caption: str = "") -> str:
    rows = [(f.code, f.where, f.iteration, f.message) for f in findings]
    return html_table(("code", "where", "iteration", "message"), rows, caption=caption)


def checked_share(name: str, value: float) -> float:
    if positive_number(name, value) > 1:
        raise ValueError(f"{name} is a share, and cannot be {value}. Pass one between 0 and 1.")
    return float(value)


def lacks_networks(signals: Signals) -> str | None:
    if signals.networks:
        return None
    return "the step has no optimizer; attach StepEventsAdapter(model, optimizer)"


def lacks_loss(signals: Signals) -> str | None:
    if signals.losses:
        return None
    return "no loss has been seen; if it is inside state.output, pass output_transform="


def lacks_activations(signals: Signals) -> str | None:
    networks = signals.networks.values()
    compiled = [repr(network.where(name)) for network in networks for name in network.compiled]
    if compiled:
        return f"hooks cannot see inside what is compiled: {', '.join(compiled)}"
    return lacks_networks(signals)


def listed(parameters: list[str]) -> str:
    """A few parameters, as the subject of a sentence."""
    more = f" (like {len(parameters) - 1} more here)" if len(parameters) > 1 else ""
    return f"The parameter {parameters[0]!r}{more}"
