"""The small real model that the tests serve. The first run downloads it, 270 MB."""

from functools import cache
from pathlib import Path

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"
FILES = (
    *("config.json", "generation_config.json", "model.safetensors"),
    *("tokenizer.json", "tokenizer_config.json", "special_tokens_map.json"),
)


@cache
def small_model():
    """Return its folder. Files are fetched by name, since a mirror may refuse to list them."""
    from huggingface_hub import hf_hub_download

    paths = [Path(hf_hub_download(NAME, name)) for name in FILES]
    return str(paths[0].parent)
