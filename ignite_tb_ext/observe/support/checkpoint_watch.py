"""Following Ignite's `Checkpoint`, which announces nothing, on whichever engine it is."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import wraps
from numbers import Real
from typing import Any

from ignite.engine import Engine
from ignite.handlers import Checkpoint, DiskSaver

from ignite_tb_ext._compat.ignite_compat import best_saved
from ignite_tb_ext.sinks.json_values import plain


class CheckpointWatch:
    """Knows a checkpoint's best file, and the metrics that earned it its score.

    Attributes:
        entry: The checkpoint's own note of that file, as of the last `catch_up`.
        earned: The metrics behind its score, if those were seen.
    """

    def __init__(self, checkpoint: Any) -> None:
        if not isinstance(checkpoint, Checkpoint):
            raise TypeError(
                f"checkpoint must be a KeepBest or a Checkpoint, got {type(checkpoint).__name__}. "
                "Modules go in model=; for a file that you saved yourself, call log_model(path)."
            )
        if not isinstance(checkpoint.save_handler, DiskSaver):
            raise ValueError(
                "ModelArtifact cannot find the files of this Checkpoint's save_handler. Give it a "
                "folder or a DiskSaver."
            )
        self.checkpoint = checkpoint
        self.entry: Any = None
        self.earned: dict[str, Any] | None = None
        self._restored: list[Any] | None = None
        self._scored: tuple[Any, dict[str, Any]] | None = None  # the best since the last saving

    def has_saved(self) -> bool:
        """Whether the best file has changed since the last `catch_up`."""
        return best_saved(self.checkpoint) is not self.entry

    def catch_up(self) -> bool:
        """Note the best file. Returns whether it is new, and not the one that a resume restored."""
        restored = self._restored if self.entry is None else None
        self.entry = best_saved(self.checkpoint)
        scored, self._scored = self._scored, None
        if self.entry is None:
            return False
        self.earned = scored[1] if scored and scored[0] == self.entry.priority else None
        return self.state() != restored

    def state(self) -> list[Any] | None:
        return self._restored if self.entry is None else list(plain(list(self.entry)))

    def restore(self, state: list[Any] | None) -> None:
        self.entry, self._restored = None, state

    @contextmanager
    def watching_scores(self, counts: Callable[[Engine], bool]) -> Iterator[None]:
        """Wrap the checkpoint's score function, which alone learns on which engine it is."""
        checkpoint, score_function = self.checkpoint, self.checkpoint.score_function
        if score_function is None:
            yield
            return

        @wraps(score_function, updated=())
        def noting_score(engine: Engine) -> Any:
            score: Any = score_function(engine)
            is_number = isinstance(score, Real) and counts(engine)
            if is_number and (self._scored is None or not score < self._scored[0]):
                self._scored = score, dict(engine.state.metrics)
            return score

        checkpoint.score_function = noting_score
        yield
        if checkpoint.score_function is noting_score:
            checkpoint.score_function = score_function
