"""The line to paste, which starts the server that `analyze` or `plan` advises."""

import shlex
from collections.abc import Sequence

from wakman.admission_config import AUTO
from wakman.advisor.terms import ADMISSION, STOCK
from wakman.display.plain_text import printable
from wakman.vllm.entry_points import SCHEDULER


def serve_line(
    model: str,
    options: Sequence[str],
    way: str = STOCK,
    selector: str = "auto",
    max_hold: float | str = AUTO,
) -> str:
    """Return the command. `options` are vLLM's own."""
    words = ["vllm", "serve", printable(model), *options]
    if way == STOCK:
        return shlex.join(words)
    variables = [f"WAKMAN_SELECTOR={selector}"] * (selector != "auto")
    if way == ADMISSION:
        variables.append("WAKMAN_ARMS=serving")
        variables += [] if max_hold == AUTO else [f"WAKMAN_MAX_HOLD={max_hold:g}"]
    return " ".join([*variables, shlex.join([*words, "--scheduler-cls", SCHEDULER])])
