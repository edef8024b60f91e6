"""The report on runs in batched timing."""

import json
import re
import shutil

import pytest
from support import ROOT, read_csv

from wakman.display.rows import rows_csv
from wakman.experiments.report import service_tables
from wakman.experiments.report.cautions import overload
from wakman.experiments.report.load_curves import load_panels
from wakman.experiments.report.page import Report
from wakman.experiments.report.scores import service_map
from wakman.experiments.report.service import ServiceSummary, batched_rows
from wakman.experiments.report.study import read_study
from wakman.experiments.report.verdict import verdict_on
from wakman.experiments.runs.tables import Result, read_table
from wakman.scripts.main import main
from wakman.traffic.costs import REFERENCE, costs_json

SMALL = ["workload=small", "cache.tokens=2048", "arms=[lru,arc]", "workers=1"]
COMPARE = ["compare", *SMALL, "agents=[lru,arc]", "pool_factors=[]"]


def row(agent, seed=0, good=60, turns=60, hits=50, mix="chat", more="", users=None, **columns):
    traffic = f"{mix}{more}"
    found = Result(traffic, agent, seed, 1024, 100, hits, 0, turns, 0, 1.0, 0.5, 2.0).row()
    found |= {"traffic": traffic, "mix": mix, "turns": turns, "good_turns": good, "seconds": 120}
    found |= {"output_tokens": 600, "queue_mean": 0.1, "overloaded": 0, "slo_ttft": 5.0}
    return found | {"load_users": users, "load_scale": 1.0, "tpot_mean": None} | columns


def service_of(*rows):
    rows = batched_rows(rows)
    return ServiceSummary(rows, [each for each in rows if each["agent"] == "lru"])


def test_agents_are_ranked_by_goodput_with_paired_intervals_and_the_tail():
    service = service_of(
        *(row("lru", seed, good, 200, hits=90) for seed, good in enumerate([20, 100, 180])),
        *(row("arc", seed, good, 190, ttft_p99=40) for seed, good in enumerate([28, 110, 192])),
    )
    assert service.answer() == (
        "On chat, arc has the highest goodput, 55.00 of its 95.00 turns a minute, with a TTFT p99 "
        "of 40 s: it is 5.00 ± 2.48 turns a minute above lru, whose p99 is 2 s."
    )
    table = service_tables.ranking(service)
    assert table.cells()[0][:4] == ["arc", "55.00", "+5.00 ± 2.48", "95.00"]
    assert not {"ms a token", "fewest turns"} & set(table.headers)


def test_with_no_good_turn_throughput_decides_and_a_bound_never_wins():
    service = service_of(row("lru", 0, 0, 10), row("arc", 0, 0, 14), row("infinite", 0, 50))
    assert "arc serves 7.00 turns a minute, none within the SLO" in service.answer()
    assert "2.00 turns a minute above lru" in service.answer()


def test_a_verdict_in_batched_timing_goes_by_goodput_and_names_its_price():
    service = service_of(
        *(row("lru", seed) for seed in range(3)),
        *(row("auto", seed, 100, 200, hits=90) for seed in range(3)),
        *(row("ppo", seed, good, 180, hits=10) for seed, good in enumerate([118, 120, 122])),
    )
    verdict = verdict_on(service, "ppo", "auto")
    assert verdict.is_better and not verdict_on(service, "auto", "ppo").is_better
    assert (
        "10.00 ± 2.48 turns a minute above auto, but it serves 10.00 ± 0.00 fewer" in verdict.text
    )


def test_a_heat_map_shows_scores_and_not_hit_rates():
    goods = {"chat": {"lru": 20, "arc": 80, "auto": 54}, "code": {"lru": 50, "arc": 10, "auto": 55}}
    rows = batched_rows(
        [row(agent, 0, good, 100, mix=mix) for mix in goods for agent, good in goods[mix].items()]
    )
    service = ServiceSummary(rows, [each for each in rows if each["agent"] != "auto"], True)
    assert service.ranked == ["auto", "lru", "arc"]
    texts = re.findall(r"<!-- (.*?) -->", service_map(service).decode())
    assert "0.68 1.10 0.25 1.00 1.00 0.20" in " ".join(texts)


def test_an_overload_names_its_loads_and_agents_alone():
    slow = {"overloaded": 1, "queue_mean": 30.0}
    rows = [row(agent, users=8) for agent in ("lru", "arc")]
    assert overload(batched_rows(rows)) == []
    rows += [row("lru", 0, users=16, **slow), row("lru", 1, users=16), row("arc", users=16)]
    headline, line, _ = overload(batched_rows(rows))
    assert "1 of 2 workloads" in headline
    assert line.startswith("On chat load.users=16, under lru (in 1 of 2 runs), requests waited 30")


def test_other_settings_get_their_own_panels_until_there_is_no_room():
    pools, mixes = (" cache.tokens=1", " cache.tokens=2"), ("chat", "code")
    service = service_of(
        *(row("lru", 0, mix=m, more=p, users=n) for p in pools for m in mixes for n in (16, 8))
    )
    assert [(panel.title, panel.workloads) for panel in load_panels(service, 4)][1] == (
        "code cache.tokens=1",
        {8: [2], 16: [3]},
    )
    assert [(panel.title, panel.workloads) for panel in load_panels(service, 3)][1:] == [
        ("Mean of 2 workloads cache.tokens=2", {8: [4, 6], 16: [5, 7]})
    ]
    in_files = service_of(*(row("lru", more=f" experiment={n}.yaml", users=n) for n in (8, 16)))
    assert [panel.workloads for panel in load_panels(in_files, 4)] == [{8: [0], 16: [1]}]


@pytest.fixture(scope="module")
def loads(tmp_path_factory):
    folder = tmp_path_factory.mktemp("loads")
    for scale in (1, 150):
        load = ["timing=batched", f"load.scale={scale}", "load.seconds=100", "seeds=[0,1]"]
        load.append("timing.max_num_seqs=1")
        assert main([*COMPARE, *load, "report=false", f"out={folder / str(scale)}"]) == 0
    return folder


@pytest.mark.parametrize("width", [360, 1280])
def test_an_overload_comes_first_and_the_load_is_drawn(loads, width, open_page, capsys):
    assert main(["report", f"runs={loads}"]) == 0
    page = open_page(loads / "report.html", width)
    for text in (capsys.readouterr().out, page.locator("body").inner_text().strip()):
        assert re.match(r"Overloaded.*\n+On 30-30-40 load.scale=150, under lru and arc", text)
        assert "timing.costs=reference" in text and "goodput" in text
    assert page.locator("h2").first.get_attribute("id") == "service"
    assert "TTFT p99" in (loads / "figures" / "load.svg").read_text()
    goods = [
        int(r["good_turns"]) for r in read_csv(loads / "150/results.csv") if r["agent"] == "arc"
    ]
    (shown,) = (r for r in read_csv(loads / "tables/load.csv")[2:] if r["agent"] == "arc")
    assert float(shown["goodput"]) == pytest.approx(sum(goods) / 2 * 60 / 100)


def test_one_load_says_how_to_get_the_figure_and_each_column_is_documented(loads, tmp_path, capsys):
    assert main(["report", f"runs={loads / '1'}", f"out={tmp_path}"]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "load.users=8,16,24" in page and not (tmp_path / "figures" / "load.svg").exists()
    assert "Overloaded" not in page + capsys.readouterr().out
    manual = (ROOT / "docs" / "formats.md").read_text()
    columns = read_csv(loads / "1" / "results.csv")[0]
    assert [name for name in columns if not re.search(rf"[` ]{name}[`,]", manual)] == []


@pytest.mark.parametrize(("new", "cause"), [("0", "no seconds"), ("", "seconds must be a number")])
def test_a_damaged_run_is_refused(loads, new, cause, tmp_path, capsys):
    path = shutil.copytree(loads / "1", tmp_path / "copy") / "results.csv"
    path.write_text(path.read_text().replace(",100.0,", f",{new},", 1))
    assert main(["report", f"runs={path.parent}"]) == 2
    assert cause in capsys.readouterr().err


def test_a_report_on_several_training_seeds_draws_one_run_of_each_agent(loads, tmp_path, capsys):
    for seed in (0, 1):
        folder = shutil.copytree(loads / "1", tmp_path / f"seed={seed}")
        record = json.loads((folder / "run.json").read_text())
        record |= {"learner": "arc", "seed": seed, "command": f"{record['command']} seed={seed}"}
        (folder / "run.json").write_text(json.dumps(record))
        rows = read_table(folder / "timeline.csv")
        for each in rows:  # Under another selector, the last turn is sent at another time.
            each["seconds"] *= 1 + 0.01 * seed * (each["agent"] == "arc")
        (folder / "timeline.csv").write_text(rows_csv(rows))
    assert main(["report", f"runs={tmp_path}"]) == 0
    assert "arc is that of training seed 0." in (tmp_path / "report.html").read_text()
    assert "includes the variation over its training seeds" in capsys.readouterr().out
    alone = Report(read_study(tmp_path / "seed=0")).files()["figures/timeline.svg"]
    # A clip path's id is a hash of its corners, which the layout's rounding can move.
    clip_id, pooled = (
        re.compile(rb"p[0-9a-f]{10}"),
        (tmp_path / "figures/timeline.svg").read_bytes(),
    )
    assert clip_id.sub(b"", pooled) == clip_id.sub(b"", alone)


def test_a_sweep_over_timings_keeps_every_column_and_both_answers(tmp_path, capsys):
    timings = ["--multirun", "timing=paced,batched", "seeds=[0]"]
    assert main([*COMPARE, *timings, f"out={tmp_path}"]) == 0
    turns = [row["turns"] for row in read_csv(tmp_path / "results.csv")]
    assert [bool(each) for each in turns] == [False, False, True, True]
    told = capsys.readouterr().out
    assert re.search(r"On 30-30-40 timing=batched, a single run .* has a goodput of", told)
    assert re.search(r"Over 2 workloads, a single run .* has a hit rate of", told)


@pytest.mark.parametrize(("fitted", "warns"), [(0, False), (501, True), (502, False)])
@pytest.mark.parametrize(
    "words",
    [
        ["compare", "agents=[lru]", "arms=[lru]"],
        ["train", "agent=linucb", "steps=3", "arms=[lru,arc]", "cache_spread=1"],
        ["train", "agent=linucb", "steps=3", "arms=[lru,arc]", "cache_spread=1", "hold_out=0"],
        ["analyze"],
    ],
    ids=["compare", "train", "train unjudged", "analyze"],
)
def test_a_run_far_beyond_its_costs_fit_warns_once(words, fitted, warns, tmp_path, capsys):
    costs, out = tmp_path / "<b>.json", tmp_path / "run"
    costs.write_text(costs_json(REFERENCE._replace(fitted_context=fitted)))
    lengths = [1000, 5000, *[100] * 20]  # The second is never sent, since it does not fit.
    rows = [
        {"timestamp": 1000 * n, "input_length": length, "output_length": 4}
        | {"hash_ids": list(range(100 * n, 100 * n + length // 100))}
        for n, length in enumerate(lengths)
    ]
    (tmp_path / "log").write_text("".join(json.dumps(each) + "\n" for each in rows))
    settings = [f"trace={tmp_path / 'log'}", "block_size=100", "cache.tokens=2000", "workers=1"]
    settings += ["timing=batched", f"timing.costs='{costs}'", f"out={out}"]
    settings += ["report=false"] * (not warns and words != ["analyze"])
    assert main([*words, *settings]) == 0
    warning, told = "up to 501 tokens, and the longest here had 1,004", capsys.readouterr()
    assert (told.out + told.err).count("extrapolated") == told.err.count(warning) == warns
    if warns and "hold_out=0" not in words:
        page = (out / "report.html").read_text()
        assert warning in page and "<b>" not in page
