"""Runs `wakman analyze`, and reads its answer."""

from pathlib import Path

from support import read_csv

from wakman.scripts.main import main

LLAMA_8B = {"num_hidden_layers": 32, "hidden_size": 4096, "num_attention_heads": 32}


LLAMA_8B |= {"num_key_value_heads": 8}


def analyzed(capsys, *arguments):
    assert main(["analyze", *arguments, "workers=1", "out=run", "overwrite=true"]) == 0
    rows = read_csv(Path("run/analysis.csv"))
    found = {(row["agent"], int(row["cache_tokens"]), row["replies"]): row for row in rows}
    printed = " ".join(capsys.readouterr().out.split())
    return printed, {case: int(row["hit_tokens"]) for case, row in found.items()}
