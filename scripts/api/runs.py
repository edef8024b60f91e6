"""A run's folder, opened for reading."""

from os import PathLike
from pathlib import Path
from typing import Any

from wakman.errors import unknown
from wakman.experiments.runs.record import read_record
from wakman.experiments.runs.tables import read_table


class Run:
    """A run is what `compare`, `train`, `analyze`, `plan`, `calibrate` or `bench` wrote."""

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.record: dict[str, Any] = read_record(self.path)
        """This is the content of `run.json`."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def tables(self) -> list[str]:
        return sorted(path.stem for path in self.path.glob("*.csv"))

    def table(self, name: str = "results") -> list[dict[str, Any]]:
        """Return the rows of one CSV file, with numbers as numbers and None for an empty one."""
        if name not in self.tables:
            raise unknown(f"table in {self.path}", name, self.tables)
        return read_table(self.path / f"{name}.csv")
