"""Keeping the weights that are found comparable, and warning when no single one is right."""

from collections import defaultdict, deque
from collections.abc import Iterable, Sequence

from torch import Tensor

from ignite_tb_ext._distributed.groups import ALONE, Group
from ignite_tb_ext._torch.devices import Weight, download
from ignite_tb_ext._warnings import WarnOnce
from ignite_tb_ext.engine.weights.batch_weights import Doubt, LazyWeight

_MOST_UNREAD = 256
_TOLERANCE = 0.01  # the share of a term that may be put on the wrong batches


class Proportions:
    """Compares the denominators of a loss's terms among batches that are combined.

    Args:
        subject: What combines them.
        argument: The one with which the user states the weight.
        exact_way: Another remedy for terms that are not in proportion.
    """

    def __init__(self, subject: str, argument: str, exact_way: str) -> None:
        self._subject, self._argument, self._exact_way = subject, argument, exact_way
        self._unread: deque[tuple[int, Doubt, list[Weight]]] = deque(maxlen=_MOST_UNREAD)
        self._warnings = WarnOnce()
        self._has_warned = False
        self._divisors: set[float] = set()  # of a sum; one that has had two values is a count

    def note(self, combination: int, weight: LazyWeight, penalties: Iterable[Tensor] = ()) -> None:
        """Keep a batch's denominators, unread. Those of one `combination` are compared."""
        if not self._has_warned and (counts := weight.counts(penalties)):
            self._unread.append((combination, weight.doubt, counts))

    def check(self, ranks: Group = ALONE) -> None:
        """Read what has been noted, if anything. All of these ranks must call it."""
        unread = list(self._unread)
        self._unread.clear()
        combined = defaultdict(list)
        own: list[tuple[int, Doubt, list[Weight]]] = download(unread)() if unread else []
        for rows in ranks.gathered(own):
            for combination, doubt, counts in rows:
                if doubt == "constant" and len(self._divisors) < 2:
                    self._divisors.add(float(counts[0]))
                combined[combination, doubt, len(counts)].append(list(map(float, counts)))
        for (_, doubt, _), batches in combined.items():
            first, *others = zip(*batches, strict=True)
            for other in others:
                is_cleared = doubt == "constant" and len(self._divisors) > 1
                if not (self._has_warned or is_cleared) and _misplaced(first, other) > _TOLERANCE:
                    self._has_warned = True
                    self._warnings.warn("weights", self._message(first, other, doubt))

    def _message(self, first: Sequence[float], other: Sequence[float], doubt: Doubt) -> str:
        one, two = (", ".join(f"{n:.6g}" for n in counts[:6]) for counts in (first, other))
        if doubt == "constant":
            return (
                f"{self._subject} weighs batches equally, since the loss is a sum that is divided "
                f"by the same number for batches of {two} samples. If it is a mean over them, "
                f"divide by their number, not multiply by its inverse; or pass {self._argument}."
            )
        if doubt == "hidden":
            return (
                f"{self._subject} cannot see what the loss is a mean over: it shows no divisor, or "
                "is compiled, checkpointed, a custom function or under inference_mode. It weighs "
                f"batches by their samples ({one}), but they have {two} targets that are not "
                f"padding. Pass {self._argument}, such as lambda _, y: (y != -100).sum(), or "
                "y[:, 1:] in place of y if labels are shifted."
            )
        return (
            f"{self._subject} is not exact: the loss has terms whose denominators are not in "
            f"proportion. In batches that are combined, the first is a mean over {one} items, and "
            f"another over {two}. Batches are weighed by the first. {self._exact_way}, or pass "
            f"{self._argument} to choose the weight yourself."
        )


def _misplaced(first: Sequence[float], other: Sequence[float]) -> float:
    """The total variation distance between the batches' shares in two terms."""
    if not sum(first) or not sum(other):
        return 0.0
    pairs = zip(first, other, strict=True)
    return sum(abs(one / sum(first) - two / sum(other)) for one, two in pairs) / 2
