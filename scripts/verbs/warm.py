"""wakman warm [OPTION ...]: compile now what a server would compile at its first start.

Run it while you build an image, with NUMBA_CACHE_DIR set as it will be in the server. It needs no
model or GPU. It compiles every built-in policy, admission and the CPU tier.

--extensions FILES    as for `wakman serve`; then --arms and --selector may name your own policies
"""

import os
from collections.abc import Sequence
from contextlib import closing

import numpy as np

from wakman.admission.registry import BUILT_IN_ADMISSIONS
from wakman.control.registry import Registry
from wakman.control.settings import Settings, given_settings, parse_settings
from wakman.engines.first_run import start_compiling
from wakman.errors import WakmanError, require_extra
from wakman.jit.ahead import wait_for_all
from wakman.names import ARM_SETS
from wakman.policies.registry import BUILT_IN_POLICIES
from wakman.rig.in_process import InProcessVllm, tier_options
from wakman.scripts.inputs.vllm_command import read_arguments
from wakman.traffic.recording.rekey import Rekeyer
from wakman.vllm.plugin import Plugin

_BLOCKS, _BLOCK_SIZE = 64, 16
_RIVALS = (f"lru+{name}" for name in BUILT_IN_ADMISSIONS)
_ARMS = tuple(dict.fromkeys([*BUILT_IN_POLICIES, *ARM_SETS["serving"], *_RIVALS]))


def run(arguments: Sequence[str]) -> None:
    if others := read_arguments(arguments).vllm_options:
        raise WakmanError(f"warm takes no model and no option of vLLM's; leave out {others[0]}")
    require_extra("vllm", "vllm", "warm")
    given = parse_settings(given_settings({}))
    own = Settings(given.selector, given.arms, given.parameters, extensions=given.extensions)
    built_in = Settings("auto", list(_ARMS))
    start_compiling("batched", _ARMS)
    options = tier_options(_BLOCKS, _BLOCK_SIZE)
    with closing(InProcessVllm(None, _BLOCKS, _BLOCK_SIZE, options)) as vllm:
        for settings in (built_in, own):
            _start_once(vllm, settings)
    wait_for_all()
    Rekeyer()(np.zeros(1, np.int64))
    print(f"Compiled into {os.environ.get('NUMBA_CACHE_DIR') or 'the cache beside the package'}")


def _start_once(vllm: InProcessVllm, settings: Settings) -> None:
    with closing(Plugin()) as plugin:
        plugin.start(vllm.cache_manager, settings, Registry(settings), scheduler=vllm.scheduler)
