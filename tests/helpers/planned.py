"""Has vLLM plan many models in one process, which saves a test the time to start each."""

import json
import subprocess
import sys
from pathlib import Path

from wakman.rig.ask import planner_environment


def answers_to(commands, folder):
    """`commands` has the arguments of `vllm serve` by name. Each gets a plan or an error."""
    path = folder / "answers.json"
    path.write_text(json.dumps({name: list(map(str, words)) for name, words in commands.items()}))
    subprocess.run([sys.executable, __file__, path], env=planner_environment(folder), check=True)
    return json.loads(path.read_text())


def stand_in_for_own_code():
    """Give vLLM a class for the one family whose configs come with their own."""
    from types import SimpleNamespace

    from transformers import AutoConfig, PretrainedConfig

    class Searched(PretrainedConfig):
        model_type = "nemotron-nas"

        def __init__(self, **given):
            super().__init__(**given)
            blocks = json.dumps(given.get("block_configs", []))
            self.block_configs = json.loads(blocks, object_hook=lambda x: SimpleNamespace(**x))

        def to_dict(self):
            return {k: v for k, v in super().to_dict().items() if k != "block_configs"}

    AutoConfig.register(Searched.model_type, Searched)


if __name__ == "__main__":
    from wakman.rig.planner import answer_to

    found = {}
    for name, words in json.loads(Path(sys.argv[1]).read_text()).items():
        if name == "nemotron-nas":
            stand_in_for_own_code()
        found[name] = answer_to(words)
    Path(sys.argv[1]).write_text(json.dumps(found))
