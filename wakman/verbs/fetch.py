"""The verb `fetch`, which downloads the public traces."""

import shlex
from pathlib import Path

from tqdm import tqdm

from wakman.conf.traffic_schema import Fetch
from wakman.display.plain_text import printable
from wakman.errors import WakmanError
from wakman.experiments.runs.invocation import Invocation
from wakman.inputs.public_folder import SOURCES, PublicFolder
from wakman.traffic.public import catalog


def run(invocation: Invocation[Fetch]) -> Path:
    settings = invocation.settings
    if not settings.out:
        raise WakmanError("name the folder to fill, as out=DIR")
    out = Path(settings.out)
    print(catalog.CREDIT, flush=True)
    with tqdm(unit="B", unit_scale=True, leave=False, disable=None) as progress:
        folder = PublicFolder(out, settings.mirror, settings.overwrite, progress.update)
        differing = [file.name for file in catalog.FILES if not folder.provide(file)]
    if differing:
        raise WakmanError(
            f"the SHA-256 is not the published one for {', '.join(differing)} in {out}, so results "
            "may differ from ours. All files are kept; overwrite=true makes those again"
        )
    if (out / SOURCES).is_dir():
        print(printable(f"Nothing else reads {out / SOURCES}, so you may delete it."))
    following = shlex.quote(f"trace={out / catalog.FILES[0].name}")
    print(
        printable(f"The traces in {out} are the published ones. Next: wakman analyze {following}")
    )
    return out
