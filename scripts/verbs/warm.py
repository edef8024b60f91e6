"""wakman warm [OPTION ...]: compile now what a server would compile at its first start.

Run it while you build an image, with NUMBA_CACHE_DIR set as it will be in the server. It needs no
model or GPU. It compiles every built-in policy, admission and the CPU tier.

--extensions FILES    as for `wakman serve`; then --arms and --selector may name your own policies
"""

import os
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from wakman.admission.registry import ADMISSIONS
from wakman.control.registry import Registry
from wakman.control.settings import Settings, given_settings, parse_settings
from wakman.errors import WakmanError, require_extra
from wakman.names import ARM_SETS
from wakman.policies.registry import POLICIES
from wakman.rig.in_process import InProcessVllm, tier_options
from wakman.scripts.inputs.vllm_command import read_arguments
from wakman.traffic.recording.rekey import Rekeyer
from wakman.vllm.plugin import Plugin

_BLOCKS, _BLOCK_SIZE = 64, 16


def run(arguments: Sequence[str]) -> None:
    if others := read_arguments(arguments).vllm_options:
        raise WakmanError(f"warm takes no model and no option of vLLM's; leave out {others[0]}")
    require_extra("vllm", "vllm", "warm")
    given = parse_settings(given_settings({}))
    own = Settings(given.selector, given.arms, given.parameters, extensions=given.extensions)
    rivals = [f"lru+{name}" for name in ADMISSIONS]
    built_in = Settings("auto", list(dict.fromkeys([*POLICIES, *ARM_SETS["serving"], *rivals])))
    options = tier_options(_BLOCKS, _BLOCK_SIZE)
    with closing(InProcessVllm(None, _BLOCKS, _BLOCK_SIZE, options)) as vllm:
        for settings in (built_in, own):
            _start_once(vllm, settings)
    Rekeyer()(np.zeros(1, np.int64))
    print(f"Compiled into {os.environ.get('NUMBA_CACHE_DIR') or 'the cache beside the package'}")


def _start_once(vllm: InProcessVllm, settings: Settings) -> None:
    with closing(Plugin()) as plugin:
        plugin.start(vllm.cache_manager, settings, Registry(settings), scheduler=vllm.scheduler)
