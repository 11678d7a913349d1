"""Several runs as one table."""

from collections.abc import Sequence
from typing import Any

from ignite_tb_ext.sinks.json_values import flattened
from ignite_tb_ext.sinks.memory import MemorySink
from ignite_tb_ext.views import Table


class Sweep(dict[str, MemorySink]):
    """The runs in a folder, by name, as `read_run` gives them.

    Examples:
        >>> for rate in (0.1, 0.2):
        ...     with TensorBoardSink(f"sweep/{rate}") as sink:
        ...         sink.scalar("valid/loss", 5 * rate, step=1)
        >>> table = read_run("sweep").table
        >>> table.columns, table.rows
        (['run', 'step', 'valid/loss'], [['0.1', 1, 0.5], ['0.2', 1, 1.0]])
    """

    @property
    def table(self) -> Table:
        """A row for each run: the settings that differ, its last step, and the last values."""
        settings = differing_settings(list(self.values()))
        tags = list(dict.fromkeys(tag for run in self.values() for tag in run.scalars))
        rows = []
        for at, (name, run) in enumerate(self.items()):
            last = {tag: points[-1] for tag, points in run.scalars.items()}
            step = max((step for step, _ in last.values()), default=None)
            values = [last[tag][1] if tag in last else None for tag in tags]
            rows.append([name, *(column[at] for column in settings.values()), step, *values])
        names = [f"config.{name}" if name in ("run", "step", *tags) else name for name in settings]
        return Table(["run", *names, "step", *tags], rows)

    def to_dataframe(self, *, curves: bool = False) -> Any:
        """`table` as a pandas DataFrame; or with `curves`, a row for each `run` and `step`."""
        frames = {name: run.to_dataframe() for name, run in self.items()}
        import pandas

        if curves:
            return pandas.concat(frames, names=["run"])
        return pandas.DataFrame(self.table.rows, columns=self.table.columns).set_index("run")

    def _repr_html_(self) -> str:
        return self.table._repr_html_()


def differing_settings(runs: Sequence[MemorySink]) -> dict[str, list[Any]]:
    """By dotted name, each run's value of the settings that are not the same in all."""
    configs = [_settings_of(run) for run in runs]
    names = dict.fromkeys(name for config in configs for name in config)
    columns = {name: [config.get(name) for config in configs] for name in names}
    return {name: values for name, values in columns.items() if any(v != values[0] for v in values)}


def _settings_of(run: MemorySink) -> dict[str, Any]:
    """Those of the latest start. Where its files are is no setting."""
    config = {
        key: v for records in run.configs.values() for _, c in records for key, v in c.items()
    }
    places = (".directory", ".path")
    found = flattened(config).items()
    return {k: v for k, v in found if not (k.startswith("handlers.") and k.endswith(places))}
