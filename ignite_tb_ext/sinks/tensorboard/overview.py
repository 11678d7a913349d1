"""The few charts that TensorBoard opens on."""

import re
from collections.abc import Iterable, Sequence

from ignite_tb_ext.sinks.records import ImageRecord, Record, ScalarRecord

OVERVIEW = "0_overview/"  # TensorBoard sorts its groups by name

_MOST = {"loss": 3, "validation loss": 1, "metric": 1, "picture": 1}
_LOSS = re.compile("loss|nll|err|cost", re.IGNORECASE)


class Overview:
    """Picks the records to repeat: those with the given tags, or the first few of each kind."""

    def __init__(self, tags: Sequence[str] | None) -> None:
        is_list = isinstance(tags, list | tuple) and all(isinstance(tag, str) for tag in tags)
        if tags is not None and not is_list:
            raise TypeError(
                f"overview must be a list of tags, got {tags!r}. Pass one such as ['train/loss', "
                "'valid/accuracy'], or [] for none."
            )
        self._is_given = tags is not None
        self._kinds = dict.fromkeys(tags or (), "given")  # by the tags that are shown
        self._seen: set[str] = set()
        self._validation: str | None = None
        self._loss = "loss"
        self._other_weights: tuple[str, ...] = ()
        self._pictures: tuple[str, ...] = ()
        self._outputs: Sequence[Iterable[str]] = ()

    @property
    def missing(self) -> list[str]:
        """The given tags under which no curve or picture has come."""
        return [tag for tag in self._kinds if tag not in self._seen]

    def choose(
        self,
        validation: str,
        loss: str,
        other_weights: Sequence[str],
        pictures: Sequence[str],
        outputs: Sequence[Iterable[str]],
    ) -> None:
        """Choose the tags from now on, unless they were given.

        Args:
            validation: The prefix of the main evaluator's tags.
            loss: The name of its loss among its metrics.
            other_weights: The prefixes of metrics that are not of the live model.
            pictures: The tags of the handlers that draw the model's output.
            outputs: The names that each `LossLogger` has come to log.
        """
        if not self._is_given:
            self._other_weights, self._pictures = tuple(other_weights), tuple(pictures)
            self._validation, self._loss, self._outputs = validation, loss, outputs

    def shows(self, record: Record) -> bool:
        """Whether to repeat this record, which has just been written."""
        if not isinstance(record, ScalarRecord | ImageRecord):
            return False
        is_open = self._validation is not None and record.tag not in self._seen
        kind = self._kind_of(record) if is_open else None
        if kind is not None and list(self._kinds.values()).count(kind) < _MOST[kind]:
            self._kinds[record.tag] = kind
        self._seen.add(record.tag)
        return record.tag in self._kinds

    def _kind_of(self, record: Record) -> str | None:
        if isinstance(record, ImageRecord):
            is_output = not record.tag.endswith(("/input", "/target"))
            is_drawn = any(f"{record.tag}/".startswith(f"{tag}/") for tag in self._pictures)
            return "picture" if is_output and is_drawn else None
        outputs = [f"train/{name}" for names in self._outputs for name in list(names)]
        if record.tag in (list(filter(_LOSS.search, outputs)) or outputs):
            return "loss"
        name = record.tag.removeprefix(f"{self._validation}/")
        if name == record.tag or "/" in name or name.startswith(("batch_", *self._other_weights)):
            return None
        return "validation loss" if name == self._loss else "metric"
