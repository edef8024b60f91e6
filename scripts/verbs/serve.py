"""wakman serve MODEL [OPTION ...]: run `vllm serve` with wakman choosing its eviction policy.

--selector NAME       auto (the default), another selector, a policy, or a selector file
--arms SET            what it chooses from: a set's name, or a list such as lru,arc; with
                      serving, it may also reorder requests and hold them back
--max-hold S          after this wait, no later request starts first (auto)
--deadline S          a call that does not stream is refused if it is still held by then
--tenant SOURCE       share an overload by tenant, which salt, adapter, api_key or header:NAME names
--tenant-weights JSON each one's share under overload, as in {"team-a": 3}
--parameters JSON     for a policy or the selector, as in {"auto": {"margin": 0.01}}
--mode NAME           start to manage (the default), to observe, or off
--observe             --mode observe: leave eviction stock, and report what each arm would gain
--settings-file FILE  follow the mode, selector and policy in this YAML or JSON while it runs
--record FILE         write a content-free trace for `compare` and `train`
--record-mib N        stop recording at this size (1024)
--record-total-mib N  never stop: rotate, and delete the oldest parts beyond this size
--predictor FILE      keep what return_time learns there, so that a restart begins warm
--guard-seconds N     how long the hit rate may stay behind LRU's (0 for no guard)
--max-tenants N       the most tenants with hit rates of their own (64; 0 tells none apart)
--costs NAME          adds modelled seconds of prefill to the metrics: a preset or a costs.json
--on-error stock      if wakman cannot start, serve without it
--extensions FILES    Python files that register policies, selectors or features of your own
--scheduler-cls NAME  a scheduler of your own, which wakman then attaches to
--weightless          no forward pass, and a token for each byte of text; a MODEL, if given,
                      lends its cache's layout; with --costs, steps take the time that those give
--time-scale X        or that time divided by X

Every other option goes to vLLM. Set WAKMAN_ADMIN_TOKEN to turn on /v1/wakman.
"""

import os
from collections.abc import Sequence

from wakman.errors import WakmanError
from wakman.inputs.telling import tell
from wakman.names import CPU_PLATFORM_VARIABLE
from wakman.scripts.inputs.vllm_command import copy_cache, load_vllm, read_arguments
from wakman.vllm.platforms import is_on_cpu, sign_of_a_gpu


def run(arguments: Sequence[str]) -> None:
    launch = read_arguments(arguments)
    if not (launch.weightless or launch.vllm_options):
        raise WakmanError("name a model to serve, or give --weightless")
    load_vllm(launch, copy_cache(launch))
    if not launch.weightless and is_on_cpu():
        _own_up_to_the_cpu()
    from vllm.entrypoints.cli.main import main

    main()


def _own_up_to_the_cpu() -> None:
    if os.environ[CPU_PLATFORM_VARIABLE] == "auto" and (sign := sign_of_a_gpu()):
        raise WakmanError(
            f"vLLM finds no GPU that works, though {sign}; see what nvidia-smi says, or set "
            f"{CPU_PLATFORM_VARIABLE}=1 to serve from the CPU"
        )
    tell("Warning: this server runs on the CPU, which is very slow and only fit for a trial")
