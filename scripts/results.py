"""Rebuilds `results/`: runs each comparison that it lacks, and then writes its tables.

Run it as `make results`. To run a comparison again, delete its folder. The public traces are read
from a folder or link named `traces`; without it, their comparisons stay as they are.
"""

import sys
from pathlib import Path

from wakman.files import write_atomically
from wakman.scripts.experiments import EXPERIMENTS
from wakman.scripts.main import main as wakman
from wakman.scripts.results_page import render

FOLDER = Path("results")


def main(prefixes: list[str]) -> int:
    for name, settings in EXPERIMENTS.items():
        out, arguments = FOLDER / name, settings.split()
        if (out / "run.json").exists() or not name.startswith(tuple(prefixes) or ""):
            continue
        if "trace=" in settings and not Path("traces").is_dir():
            print(f"Leaving out {name}: there is no folder named traces.")
        elif status := wakman(["compare", *arguments, f"out={out}", "overwrite=true"]):
            return status
    for name, content in render(FOLDER).items():
        write_atomically(FOLDER / name, content)
    return 0


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
