"""Tells the user what was inferred from the inputs."""

import sys

from wakman.display.plain_text import printable


def tell(finding: str) -> None:
    print(f"{printable(finding)}.", file=sys.stderr)
