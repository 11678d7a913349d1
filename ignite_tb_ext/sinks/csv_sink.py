"""Scalars in a CSV file."""

import csv
import io
import os
import re
from collections.abc import Iterable
from pathlib import Path

from ignite_tb_ext._checks import checked_path
from ignite_tb_ext._distributed.groups import rank
from ignite_tb_ext._folders import LocalFolder, explaining_write_errors
from ignite_tb_ext.sinks.records import Record, ScalarRecord
from ignite_tb_ext.sinks.sink import DEFAULT_PENDING_BYTES, Sink

_HEADER = "step,tag,value\n"
_FORMULA = re.compile(r"\s*[=+\-@＝＋－＠]")
_ROW = re.compile(r'(-?\d+),"')


class CsvSink(Sink):
    """Writes scalars to a UTF-8 file with the columns `step`, `tag` and `value`.

    After a restart under `AutoResume`, the file is that of the uninterrupted run. A new run moves
    the rows of an earlier one to `<name>.earlier-1.csv`, and so on. A tag that a spreadsheet would
    take for a formula gets a `'` in front. Records that are no scalars are ignored.

    Args:
        path: The file, on this machine. Its folder is made if need be.
        max_pending_bytes: As for `Sink`.

    Examples:
        >>> with CsvSink("runs/first/scalars.csv") as sink:
        ...     sink.scalar("answer", 42, step=1)
        >>> print(sink.path.read_text(), end="")
        step,tag,value
        1,"answer",42.0
    """

    def __init__(
        self, path: str | os.PathLike[str], *, max_pending_bytes: int = DEFAULT_PENDING_BYTES
    ) -> None:
        super().__init__(max_pending_bytes=max_pending_bytes)
        if "://" in str(path):
            raise ValueError("CsvSink appends to a file, which a URL does not allow. Pass a path.")
        self.path = checked_path("path", path)
        self._held: list[str] = []
        self._early: list[str] = []  # this sink's rows at step 0, which belong to the next run
        self._last: set[str] = set()  # rows at the step of a restart, which it may repeat
        self._steps: set[int] = set()  # the first two that this sink has logged
        self._earlier: tuple[int, int] | None = None  # the file's first step, and its rows
        if rank() == 0:
            with explaining_write_errors(f"to {self.path}", "the path of a writable file"):
                self._replace(rows := self._rows())  # without a row that a killed job has torn
                step = rows[-1].partition(",")[0] if rows else "0"
                self._last = {row for row in rows if step != "0" and row.startswith(f"{step},")}
                steps = {int(row.partition(",")[0]) for row in rows} - {0}
                self._earlier = (min(steps), len(rows)) if len(steps) > 1 else None

    def write(self, record: Record) -> None:
        if isinstance(record, ScalarRecord):
            tag = re.sub(r"[\x00-\x1f\x7f]", " ", record.tag.encode(errors="replace").decode())
            cells = record.step, "'" * bool(_FORMULA.match(tag)) + tag, float(record.value)
            self._steps |= {record.step} if record.step > 0 and len(self._steps) < 2 else set()
            # With quotes, a spreadsheet that splits at semicolons leaves a tag whole too.
            csv.writer(row := io.StringIO(), quoting=csv.QUOTE_NONNUMERIC).writerow(cells)
            if (line := row.getvalue().rstrip() + "\n") in self._last:
                return
            self._held.append(line)
            self._early = [*self._early, self._held[-1]] if record.step <= 0 else []

    def commit(self) -> None:
        """Rows that cannot be written, as while a spreadsheet locks the file, are kept."""
        if self._held:
            self.path.parent.mkdir(parents=True, exist_ok=True)
            with self.path.open("ab", buffering=0) as file:
                size = file.seek(0, os.SEEK_END)
                data = (_HEADER * (not size) + "".join(self._held)).encode()
                if file.write(data) != len(data):
                    file.truncate(size)
                    raise OSError("the disk is full")
            self._held = []

    def release(self) -> None:
        """Without a trainer to say so, a run is new if it has begun where the file does."""
        self.dropped += len(self._held)
        if self._earlier and len(self._steps) > 1 and min(self._steps) <= self._earlier[0]:
            rows, count = self._rows(), self._earlier[1]
            self._set_aside(rows[:count], rows[count:])

    def begin(self, step: int) -> None:
        rows, self._earlier = self._rows() if step == 0 else [], None
        self._last = set() if step == 0 else self._last
        if earlier := rows[: len(rows) - len(self._early)]:
            self._set_aside(earlier, self._early)

    def rewind(self, step: int) -> None:
        if step == 0:
            self.begin(0)
            return
        rows, self._earlier = self._rows(), None
        earlier = rows[: len(rows) - len(self._early)]
        known = {row.rpartition(",")[0] for row in earlier}
        new = [row for row in self._early if row.rpartition(",")[0] not in known]
        self._replace(row for row in earlier + new if int(row.partition(",")[0]) <= step)
        self._early, self._last = [], {row for row in rows if row.startswith(f"{step},")}

    def start_over(self) -> None:
        self._early = [row for row in self._rows() if row.startswith("0,")]
        self._replace(self._early)

    def __repr__(self) -> str:
        return f"CsvSink({str(self.path)!r})"

    def _set_aside(self, earlier: list[str], own: list[str]) -> None:
        stem, suffix = self.path.stem, self.path.suffix
        names = (f"{stem}.earlier-{number}{suffix}" for number in range(1, 1 << 30))
        self._replace(earlier, next(p for p in map(self.path.with_name, names) if not p.exists()))
        self._replace(own)

    def _forget_held(self) -> None:
        self._held = []

    def _rows(self) -> list[str]:
        if not self.path.exists():
            return []
        text = self.path.read_text("utf-8-sig", errors="replace")
        *lines, torn = text.split("\n")
        header, *rows = [f"{line}\n" for line in lines] or [torn or _HEADER]
        if header != _HEADER or not all(map(_ROW.match, rows)):
            raise ValueError(
                f"{self.path} is not as CsvSink writes it, with the columns step,tag,value. "
                "Another program has made it or saved it again. Move it away, or pass another path."
            )
        return rows

    def _replace(self, rows: Iterable[str], path: Path | None = None) -> None:
        path, text = path or self.path, _HEADER + "".join(rows)
        if not path.exists() or path.read_bytes() != text.encode():
            with LocalFolder(path.parent).writing(path.name) as unfinished:
                unfinished.write_bytes(text.encode())
