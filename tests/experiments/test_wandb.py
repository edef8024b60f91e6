"""Real offline runs of Weights & Biases, read back from their logs."""

import json
import socket
from pathlib import Path

import pytest
import wandb
from controllers import CROWD
from support import read_csv
from wandb.proto.wandb_internal_pb2 import Record

from wakman.experiments.report import tracking
from wakman.scripts.main import main
from wakman.selection import load_selector

SMALL = ["workload=small", "cache.tokens=2048", "arms=paper", "report=false", "workers=1"]
HEADER_BYTES, BLOCK_BYTES = 7, 32_768


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """A port of our own that never answers, in place of W&B's. No account is in reach."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("WANDB_API_KEY", raising=False)
    for name in ("NETRC", "WANDB_CONFIG_DIR", "WANDB_DATA_DIR", "WANDB_CACHE_DIR"):
        monkeypatch.setenv(name, str(tmp_path / name))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        listener.setblocking(False)
        monkeypatch.setenv("WANDB_BASE_URL", f"http://127.0.0.1:{listener.getsockname()[1]}")
        yield listener
        wandb.teardown()


def records(folder):
    """The log is in LevelDB's format: blocks of pieces, each with its length and its kind."""
    (path,) = Path(folder).glob("wandb/offline-run-*/*.wandb")
    log, place, pieces = path.read_bytes(), HEADER_BYTES, b""
    while place + HEADER_BYTES <= len(log):
        if -place % BLOCK_BYTES < HEADER_BYTES:
            place += -place % BLOCK_BYTES
        length, kind = int.from_bytes(log[place + 4 : place + 6], "little"), log[place + 6]
        place += HEADER_BYTES + length
        pieces += log[place - length : place]
        if kind in (1, 4):
            yield Record.FromString(pieces)
            pieces = b""


def values(items):
    return {item.key or ".".join(item.nested_key): json.loads(item.value_json) for item in items}


def test_an_offline_run_has_config_curves_table_and_selector_and_sends_nothing(server):
    tracked = ["wandb=offline", "wandb.group=it's a sweep", "wandb.entity=a-team"]
    assert main(["train", "agent=linucb", "steps=60", *SMALL, *tracked, "out=run"]) == 0
    logged = list(records("run"))
    run = next(record.run for record in logged if record.HasField("run"))
    config = values(run.config.update)
    assert (run.run_group, config["agent"]["name"], config["steps"]) == (
        "it's a sweep",
        "linucb",
        60,
    )

    history = [values(record.history.item) for record in logged if record.HasField("history")]
    curve = [(row["steps"], row["train/hit_rate"]) for row in history if "train/hit_rate" in row]
    assert len(curve) >= 2 and curve == [
        (int(row["steps"]), pytest.approx(100 * int(row["hit_tokens"]) / int(row["prompt_tokens"])))
        for row in read_csv(Path("run/episodes.csv"))
    ]
    (table,) = (json.loads(path.read_text()) for path in Path("run").rglob("results*.table.json"))
    hits = [row[table["columns"].index("hit_tokens")] for row in table["data"]]
    assert hits == [int(row["hit_tokens"]) for row in read_csv(Path("run/results.csv"))]
    assert any("results" in key for row in history for key in row)
    (artifact,) = (record.artifact for record in logged if record.artifact.type == "model")
    assert load_selector(artifact.manifest.contents[0].local_path).provenance["steps"] == 60

    assert main(["report", "runs=run", "wandb=offline"]) == 0
    specification = Path("run/wandb-report.json").read_text()
    for words in ("it's a sweep", "train/gain_on_lru", "regret/linucb", "worst regret"):
        assert words in specification
    with pytest.raises(BlockingIOError):
        server.accept()


def test_each_update_of_ppo_is_logged():
    words = ["steps=64", "agent.envs=2", "agent.rollout_steps=32", "judge_seeds=[]"]
    assert main(["train", *words, *SMALL, "wandb=offline", "out=run"]) == 0
    history = [values(record.history.item) for record in records("run")]
    names, rows = ("entropy", "kl", "value_loss"), read_csv(Path("run/updates.csv"))
    logged = [[row[f"train/{name}"] for name in names] for row in history if "train/kl" in row]
    assert len(rows) == 2 and logged == [[float(row[name]) for name in names] for row in rows]
    assert all(0.6 < entropy < 0.7 and kl > 0 and loss > 0 for entropy, kl, loss in logged)
    assert [row["steps"] for row in history if "train/curve" in row] == [64]


def test_a_batched_run_logs_what_its_users_got():
    batched = ["timing=batched", "slo.ttft=0.018", "agents=[lru]", "seeds=[0]"]
    assert main(["compare", *SMALL, *batched, "wandb=offline", "out=run"]) == 0
    (row,), summary = read_csv(Path("run/results.csv")), {}
    for record in records("run"):
        summary |= values(record.summary.update)
    assert 0 < int(row["good_turns"]) < int(row["turns"])
    assert summary["goodput/lru"] == pytest.approx(int(row["good_turns"]) / 10)
    assert summary["ttft_p99/lru"] == pytest.approx(float(row["ttft_p99"]))
    assert "fewest_turns/lru" not in summary
    (table,) = (json.loads(path.read_text()) for path in Path("run").rglob("results*.table.json"))
    assert table["columns"] == list(row)
    assert main(["report", "runs=run", "wandb=offline"]) == 0
    specification = Path("run/wandb-report.json").read_text()
    assert "goodput/lru" in specification and "timing.costs=reference" in specification


@pytest.mark.parametrize("key", [None, "a" * 40], ids=["no account", "no answer"])
def test_a_run_that_cannot_go_online_is_kept_offline(key, monkeypatch, capsys):
    if key:
        monkeypatch.setenv("WANDB_API_KEY", key)
    monkeypatch.setattr(tracking, "TIMEOUT_SECONDS", 1)
    assert main(["compare", *SMALL, "agents=[lru]", "seeds=[0]", "wandb=online", "out=run"]) == 0
    assert "W&B is offline, because" in capsys.readouterr().err
    assert any("hit_rate/lru" in values(record.summary.update) for record in records("run"))
    assert main(["report", "runs=run", "wandb=online"]) == 2
    assert "was not saved" in capsys.readouterr().err and Path("run/report.html").exists()


def test_a_suites_run_logs_its_iqm_its_scenarios_and_its_profiles(monkeypatch):
    monkeypatch.setattr("wakman.traffic.serving.serving_suite", lambda: [CROWD])
    words = ["workload=serving", "agents=[lru,tuned]", "arms=[lru]", "seeds=[0,1]", "workers=1"]
    assert main(["compare", *words, "report=false", "wandb=offline", "out=run"]) == 0
    summary = {}
    for record in records("run"):
        summary |= values(record.summary.update)
    scores = {row["agent"]: float(row["score"]) for row in read_csv(Path("run/scores.csv"))}
    assert summary["score/lru"] == pytest.approx(scores["lru"], abs=1e-6)
    assert summary["iqm/lru"] == pytest.approx(scores["lru"] / scores["tuned"], abs=1e-4)
    assert summary["iqm_low/lru"] < summary["iqm/lru"] < summary["iqm_high/lru"]
    for name in ("scenarios", "profiles_table"):
        assert list(Path("run").rglob(f"{name}*.table.json"))
    assert main(["report", "runs=run", "wandb=offline"]) == 0
    built = Path("run/wandb-report.json").read_text()
    assert all(part in built for part in ("iqm/lru", "profiles_table", "Scores by scenario"))
