"""The verb `export`, which writes a trained selector to a file of its own."""

from pathlib import Path

from wakman.conf.schema import Export
from wakman.errors import WakmanError
from wakman.experiments.runs.folder import find_checkpoint
from wakman.experiments.runs.invocation import Invocation
from wakman.experiments.runs.new_file import new_file
from wakman.selection import LearnedControl, load_selector, save_selector


def run(invocation: Invocation[Export]) -> Path:
    settings = invocation.settings
    if settings.run is None:
        raise WakmanError("name the folder of a training run, as run=DIR")
    checkpoint = find_checkpoint(settings.run)
    selector = load_selector(checkpoint)
    out = Path(settings.out) if settings.out else checkpoint.with_name("selector.safetensors")
    if out.is_dir() or out.resolve() == checkpoint.resolve():
        raise WakmanError(f"out must name a new file, and {out} is a folder or the checkpoint")
    with new_file(out, settings.overwrite) as partial:
        save_selector(selector, partial)
    does = "steers" if isinstance(selector, LearnedControl) else "chooses among"
    print(f"Wrote {out}, which {does} {', '.join(arm.name for arm in selector.arms)}")
    return out
