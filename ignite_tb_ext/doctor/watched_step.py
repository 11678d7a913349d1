"""What a rule can ask about the step that is being watched."""

from functools import cached_property
from typing import Any

from ignite.engine import Engine

from ignite_tb_ext._torch.autograd import nodes_behind
from ignite_tb_ext.doctor.recording import DROPOUTS, LOSSES, Call, Recording, Seen, seen_in

RESHAPING = (
    "View",
    "UnsafeView",
    "Reshape",
    "Squeeze",
    "Unsqueeze",
    "Permute",
    "Transpose",
    "TBackward",
    "ToCopy",
    "Clone",
    "Slice",
    "Select",
    "Alias",
)
_MILD = DROPOUTS | {"clamp", "clip"}


class CannotRunError(Exception):
    """A rule lacks something, and is tried again at its next turn. `cannot_run` lists why."""


class WatchedStep:
    """The torch calls of the step that is being watched, and its autograd graph.

    Without such a step these raise, and the rule is listed in `Doctor.cannot_run`.
    """

    recording: Recording | None = None
    evaluator: Engine | None = None

    @property
    def calls(self) -> list[Call]:
        """The step's calls, in order. Of those that packages make, only the telling ones."""
        if self.recording is None:
            raise CannotRunError(
                "the step was not watched, being compiled or too early; preflight() can"
            )
        if self.recording.error is not None:
            raise CannotRunError(f"watching the step raised {type(self.recording.error).__name__}")
        return self.recording.calls

    def named(self, *names: str) -> list[Call]:
        """The calls of these names, such as `"cross_entropy"`, `"backward"` or `"step"`."""
        return [call for call in self.calls if call.name in names]

    @cached_property
    def reached(self) -> set[Any]:
        """The autograd nodes that the backward passes went through."""
        roots = [call.args[:1] for call in self.named("backward", "grad")]
        return set(nodes_behind(root.node for root in seen_in(roots)))

    def trains_on(self, call: Call) -> bool:
        """Whether the call's result, or one of them, is part of a loss that was differentiated."""
        return any(result.node in self.reached for result in seen_in(call.result))

    @cached_property
    def loss_calls(self) -> list[tuple[Call, Seen, Seen]]:
        """`(call, input, target)` for each of torch's loss functions that was trained on.

        In an evaluation all of them count.
        """
        calls = (c for c in self.named(*LOSSES) if self.evaluator or self.trains_on(c))
        rows = ((c, c.argument(0, "input"), c.argument(1, "target")) for c in calls)
        return [row for row in rows if isinstance(row[1], Seen) and isinstance(row[2], Seen)]

    @cached_property
    def _made_by(self) -> dict[Any, Call]:
        calls = (c for c in reversed(self.calls) if c.name != "forward")
        return {c.result.node: c for c in calls if isinstance(c.result, Seen) and c.result.node}

    def last_call(self, tensor: Any) -> Call | None:
        """The call that has made a `Seen` tensor, or an autograd node."""
        return self._made_by.get(getattr(tensor, "node", tensor))

    def producer(self, tensor: Seen) -> tuple[str, Call | None]:
        """The operation that gave a tensor its values, such as `"Softmax"`, and the call of it."""
        node = tensor.node
        while node is not None:
            call = self._made_by.get(node)
            if type(node).__name__.startswith(RESHAPING):
                node = node.next_functions[0][0]
            elif call and call.name in _MILD and call.args[0].node is not node:
                node = call.args[0].node
            else:
                break
        return type(node).__name__.partition("Backward")[0], self._made_by.get(node)
