"""wakman train: train a selector.

agent=NAME        ppo (the default), linucb or thompson; --cfg shows the agent.* settings
arms=SET          what it chooses from: all (the default), classic, paper, or a list of policies
steps=N           steps of 30 s to train for (30000)
seed=N            for the episodes and the learner (0)
init=DIR          continue from this earlier run, which may have used another engine
workload=NAME     random (the default), or any other that `compare` takes
trace=PATH        a file or folder in place of a workload, read as `wakman analyze --help` tells
hold_out=SHARE    the last part of a trace, kept from training to judge the selector on (0.3)
cache.tokens=N    the middle pool size (524288)
cache_spread=X    pools are up to X times smaller or larger (3 in the simulator, else 1)
timing=NAME       paced (the default) or serial
engine=NAME       sim (the default), vllm (with engine.model=MODEL, a real model) or server
extensions=[F]    Python files that register policies of your own
out=DIR           for checkpoint.safetensors and episodes.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

import shlex

from wakman.agents.training import EPISODE_COUNTS, Training
from wakman.conf.schema import Train
from wakman.envs import PolicySwitchEnv
from wakman.extensions import load_extensions
from wakman.report.results import to_csv
from wakman.scripts.hold_out import HELD_OUT, split_traffic
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import CHECKPOINT, RunFolder, find_checkpoint, provenance

_SIMULATED_SPREAD = 3.0  # vLLM must restart for each new size, so there the default is one size.


def run(invocation: Invocation) -> None:
    settings: Train = invocation.settings
    load_extensions(settings.extensions)
    traffic, held_out = split_traffic(invocation)
    tokens = settings.cache.tokens
    spread = settings.cache_spread or (_SIMULATED_SPREAD if settings.engine.name == "sim" else 1)

    def make_env() -> PolicySwitchEnv:
        return PolicySwitchEnv(
            traffic,
            settings.arms,
            (max(round(tokens / spread), traffic.block_size), round(tokens * spread)),
            settings.timing,
            settings.engine,
            reward="lead_on_best",
            step_seconds=settings.step_seconds,
            shadow_tokens=settings.shadow_tokens,
            layout=settings.cache.layout(),
        )

    origin = provenance(invocation)
    training = Training(settings.agent, make_env, settings.steps, settings.seed, origin)
    if settings.init:
        training.continue_from(find_checkpoint(settings.init))
    folder = RunFolder(invocation, [CHECKPOINT, "episodes.csv", HELD_OUT])
    try:
        training.run(folder.path / CHECKPOINT)
    finally:
        if training.steps_taken:
            folder.write("episodes.csv", to_csv(EPISODE_COUNTS, training.episodes))
            folder.record(steps=training.steps_taken)
    if training.rejected:
        print(f"{training.rejected:,} requests were too large for their pool or the model.")
    if held_out:
        held_out.judge(training.selector(), folder)
    print(f"Trained. Next: wakman export run={shlex.quote(str(folder.path))} out=FILE")
