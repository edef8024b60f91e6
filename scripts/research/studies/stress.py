"""Searches for traffic on which `auto` loses to LRU, over servers that are drawn at random.

Run it as `python -m wakman.scripts.research.studies.stress FIRST COUNT` for other seeds than those
reported.
"""

import sys

from joblib import Parallel, delayed
from tabulate import tabulate

from wakman.display.rows import Row
from wakman.experiments.evaluation import replay
from wakman.traffic.generating.stress import draw

JOBS = range(300)
"""The seeds that are reported. Seeds from 10,000 on were used in tuning."""


def run(seed: int) -> Row:
    trace, tokens, layout, description = draw(seed)
    prompts = int(trace.prompt_tokens.sum())
    rates = {
        agent: int(replay(trace, agent, tokens, layout=layout).sum()) / prompts
        for agent in ("lru", "return_time", "auto")
    }
    return {"seed": seed, **description, **rates}


def main(first: str, count: str) -> None:
    seeds = range(int(first), int(first) + int(count))
    rows = Parallel(-1)(map(delayed(run), seeds))
    print(tabulate(sorted(rows, key=lambda row: row["auto"] - row["lru"])[:10], "keys"))


if __name__ == "__main__":
    main(*sys.argv[1:])
