"""wakman: choose a prefix cache's eviction policy from its traffic.

usage: wakman VERB [KEY=VALUE ...] [--config-dir DIR] [--cfg] [--multirun]
       wakman serve|doctor MODEL [OPTION ...]

  analyze   say what to run on your traffic, and what it will save
  convert   turn a log of chat requests into a trace of keyed hashes
  compare   run policies and selectors on the same traffic
  train     train a selector
  export    write a trained selector to a file of its own
  report    write the page, figures and tables for a run or a sweep
  check     test your own policy, selector, feature or workload
  bench     time the simulator, the environment and the plugin against their peers
  serve     run `vllm serve` with wakman choosing its eviction policy
  doctor    say what `serve` would do

`wakman VERB --help` lists a verb's keys, and --cfg prints all its settings without running it.
"""

import ast
import sys
from collections.abc import Sequence
from importlib import import_module
from io import TextIOWrapper
from pathlib import Path

from wakman import __version__
from wakman.errors import WakmanError, unknown
from wakman.report.plain_text import printable

_PLAIN_VERBS = ("check", "serve", "doctor")  # These take ordinary options, and never load Hydra.
_SWEPT_VERBS = ("compare", "train")
VERBS = ("analyze", "convert", *_SWEPT_VERBS, "export", "report", "bench", *_PLAIN_VERBS)

_HELP = {"-h", "--help"}
_BAD_INPUT, _INTERRUPTED = 2, 130


def main(arguments: Sequence[str] | None = None) -> int:
    if isinstance(sys.stdout, TextIOWrapper):  # A terminal may lack a letter of a name, or the ±.
        sys.stdout.reconfigure(errors="backslashreplace")
    try:
        _dispatch(*(sys.argv[1:] if arguments is None else arguments))
    except WakmanError as error:
        print(f"wakman: {printable(str(error))}", file=sys.stderr)
        return _BAD_INPUT
    except MemoryError:
        print("wakman: out of memory; use less traffic or a smaller pool", file=sys.stderr)
        return _BAD_INPUT
    except KeyboardInterrupt:
        print("wakman: interrupted", file=sys.stderr)
        return _INTERRUPTED
    return 0


def _dispatch(verb: str = "--help", *arguments: str) -> None:
    if verb in _HELP or verb == "--version":
        print(__doc__ if verb in _HELP else __version__)
        return
    if verb not in VERBS:
        raise unknown("verb", verb, VERBS)
    if _HELP.intersection(arguments):
        print(_help_of(verb))
    else:
        run_verb(verb, arguments)


def _help_of(verb: str) -> str | None:
    """Its docstring, read without the seconds that importing it would take."""
    return ast.get_docstring(ast.parse(Path(__file__).with_name(f"{verb}.py").read_bytes()))


def run_verb(verb: str, arguments: Sequence[str]) -> Path | None:
    """Return the folder or file that it wrote, if any."""
    script = import_module(f"wakman.scripts.{verb}")
    if verb in _PLAIN_VERBS:
        return script.run(arguments)
    from wakman.scripts.invocation import Invocation

    if "--cfg" in arguments:
        print(Invocation(verb, [word for word in arguments if word != "--cfg"]).as_yaml())
        return None
    if verb in _SWEPT_VERBS:
        from wakman.scripts.sweep import run_or_sweep

        return run_or_sweep(verb, arguments, script)
    return script.run(Invocation(verb, arguments))


if __name__ == "__main__":
    sys.exit(main())
