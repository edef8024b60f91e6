"""The built wheel, used outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
import zipfile

from support import ROOT, read_csv

SOURCES = ("agents", "conf", "envs", "scripts", "wakman")


def test_a_sweep_runs_from_the_wheel_with_a_users_config_folder(tmp_path):
    source, site, elsewhere = (tmp_path / name for name in ("source", "site", "elsewhere"))
    for name in SOURCES:
        shutil.copytree(ROOT / name, source / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    build = "from setuptools import build_meta; build_meta.build_wheel('dist')"
    subprocess.run([sys.executable, "-c", build], cwd=source, check=True, capture_output=True)
    zipfile.ZipFile(next(source.glob("dist/*.whl"))).extractall(site)
    assert (site / "wakman/scripts/help/compare.txt").is_file()
    assert not (site / "wakman/scripts/research").exists()
    for path in ROOT.glob("wakman/rig/weightless_model/*"):
        assert (site / path.relative_to(ROOT)).is_file()
    for compiled in (ROOT / "wakman").rglob("*.nb[ci]"):  # Only to save a minute of compiling.
        copy = site / compiled.relative_to(ROOT)
        copy.parent.mkdir(exist_ok=True)
        shutil.copy(compiled, copy)

    (elsewhere / "mine" / "workload").mkdir(parents=True)
    (elsewhere / "mine" / "workload" / "brief.yaml").write_text(
        "mixes: [30-30-40]\nseconds: 120\nlength_scale: 0.02"
    )
    sweep = [
        "compare",
        "-m",
        "experiment=selection-classic",
        "workload=brief",
        "--config-dir",
        "mine",
    ]
    sweep += ["agents=[lru,ppo]", "seeds=[0]", "cache.tokens=2048,4096", "workers=1", "out=run"]
    command = [sys.executable, "-m", "wakman.scripts.main", *sweep]
    subprocess.run(command, cwd=elsewhere, env=os.environ | {"PYTHONPATH": str(site)}, check=True)
    assert len(read_csv(elsewhere / "run" / "results.csv")) == 4
    assert [row["cache_tokens"] for row in read_csv(elsewhere / "run/tables/pools.csv")] == [
        "2048",
        "4096",
    ]
    job = json.loads((elsewhere / "run" / "cache.tokens=2048" / "run.json").read_text())
    assert job["commit"] is None and job["arms"] == ["lru", "s3fifo_drain", "s3fifo", "arc"]
