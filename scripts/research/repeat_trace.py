"""Prints a Mooncake trace several times over, each copy later and with ids of its own.

usage: python -m wakman.scripts.research.repeat_trace FILE COPIES > LONGER
"""

import json
import sys
from pathlib import Path


def main(path: str, copies: str) -> None:
    rows = [json.loads(line) for line in Path(path).read_text().splitlines()]
    span = max(row["timestamp"] for row in rows) + 1
    ids = max(max(row["hash_ids"]) for row in rows) + 1
    for copy in range(int(copies)):
        for row in rows:
            moved = {"timestamp": row["timestamp"] + copy * span}
            print(json.dumps(row | moved | {"hash_ids": [i + copy * ids for i in row["hash_ids"]]}))


if __name__ == "__main__":
    main(*sys.argv[1:])
