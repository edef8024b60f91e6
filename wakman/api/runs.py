"""A run's folder, opened for reading."""

from os import PathLike
from pathlib import Path
from typing import Any

from wakman.errors import unknown
from wakman.experiments.runs.record import read_record
from wakman.experiments.runs.tables import read_table


class Run:
    """The folder that `compare`, `train`, `analyze`, `plan`, `calibrate` or `bench` wrote.

    Args:
        path: The folder of a run or a sweep.

    Raises:
        WakmanError: If the folder has no `run.json`, or that is damaged or of a later format.
    """

    def __init__(self, path: str | PathLike[str]) -> None:
        self.path = Path(path)
        self.record: dict[str, Any] = read_record(self.path)
        """The content of `run.json`."""

    def __fspath__(self) -> str:
        return str(self.path)

    def __repr__(self) -> str:
        return f"Run({str(self.path)!r})"

    @property
    def tables(self) -> list[str]:
        """The names of the run's CSV files, without their suffix."""
        return sorted(path.stem for path in self.path.glob("*.csv"))

    def table(self, name: str = "results") -> list[dict[str, Any]]:
        """Read one of the run's CSV files.

        Args:
            name: One of `tables`.

        Returns:
            A dictionary for each row, with numbers as numbers and None for an empty number.

        Raises:
            WakmanError: If the run has no such table, or its file is damaged.
        """
        if name not in self.tables:
            raise unknown(f"table in {self.path}", name, self.tables)
        return read_table(self.path / f"{name}.csv")
