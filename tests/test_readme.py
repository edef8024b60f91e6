"""The README's figures, made again from the tables in `results/`."""

import re

import pytest
from support import ROOT

README = " ".join((ROOT / "README.md").read_text().split())
SECTIONS = dict(
    re.findall(
        r"^## (.*?)\n(.*?)(?=^## |\Z)", (ROOT / "results/README.md").read_text(), re.M | re.S
    )
)
NUMBER = r"[+-]?\d[\d,]*\.?\d*"


def rows(section, **wanted):
    """Those of its first table, in whose leading columns these values stand."""
    lines = re.search(r"(^\|.*\n)+", SECTIONS[section], re.M)[0].splitlines()
    names, _, *cells = [[cell.strip() for cell in line.split("|")[1:-1]] for line in lines]
    return [
        dict(zip(names, row, strict=True)) for row in cells if set(wanted.values()) <= {*row[:3]}
    ]


def numbers(cell):
    return [float(each.replace(",", "")) for each in re.findall(NUMBER, cell)]


def rounded(cell, places=1):
    return re.sub(NUMBER, lambda found: f"{numbers(found[0])[0]:.{places}f}", cell)


def span(cells, place=0):
    found = [numbers(cell)[place] for cell in cells]
    return [min(found), max(found)]


def cells_after(start):
    return README[README.index(f"| {start} |") + len(start) + 4 :].split("|")


def assert_rounds_to(told, exact):
    assert numbers(told) == pytest.approx(exact, abs=0.0501)


def admitted(users, hold, agent):
    section = "Admission, on real conversations of coding agents"
    return rows(section, users=str(users), hold=str(hold), agent=agent)[0]


def test_the_headline_has_both_costs_and_both_loads():
    table = README[README.index("| A fit to real") : README.index("The held requests pay")]
    cells, exact = table.split("|"), []
    for costs in ("llama-3.1-70b-h100-sxm-fp8-tp4", "reference"):
        for users in ("24", "48"):
            stock, rival, ours = rows("Admission: fitted costs, and more users", a=costs, b=users)
            ratios = " ".join([ours["over lru's"], ours["by seed"], rival["over lru's"]])
            waits = [row[name] for name in ("TTFT p50", "TTFT p99") for row in (stock, ours)]
            exact += [*numbers(f"{users} {stock['turns']} {ratios}"), *numbers(" ".join(waits))]
    told = numbers(" ".join(cells).replace("FP8", ""))
    for at, (shown, value) in enumerate(zip(told, exact, strict=True)):
        assert shown == pytest.approx(value, abs=0.501 if at % 10 > 5 and value > 10 else 0)
    assert f"serves {exact[2]:.1f} to {exact[22]:.1f} times the turns" in README


def test_the_headline_on_eviction():
    lru, arc, auto = (
        rounded(rows("Deployment: the 20 mixes", agent=name)[0]["hit rate"])
        for name in ("lru", "arc", "auto")
    )
    assert f"LRU's **{lru}% to {auto}%**, where ARC gets {arc}%" in README


@pytest.mark.parametrize(
    ("name", "agent"),
    [
        ("An oracle that knows the future", "oracle"),
        ("LinUCB", "linucb"),
        ("PPO", "ppo"),
        ("A tuned threshold on one feature", "threshold"),
        ("`auto`, with no training", "auto"),
        ("The best single arm", "return_time+reserve(seconds=10)"),
        ("The WAKMan heuristic", "wakman"),
        ("Stock vLLM", "lru"),
    ],
)
def test_the_serving_benchmark(name, agent):
    (row,), told = rows("The serving benchmark", agent=agent), cells_after(name)
    exact = [numbers(row[key]) for key in ("score", "worst score", "turns over lru's")]
    if agent == "ppo":
        seeds = re.findall(r"([\d.]+ \([\d.]+) at worst", SECTIONS["The serving benchmark"])
        exact[1] += span(seeds, 1)
    assert list(map(numbers, told[:4])) == [*exact, numbers(rounded(row["TTFT p99, s"], 0))]


def test_the_scores_on_real_conversations():
    auto, ppo, linucb, threshold = (
        numbers(rows("The serving benchmark, on real conversations", agent=name)[0]["score"])
        for name in ("auto", "ppo", "linucb", "threshold")
    )
    told = numbers(re.search(r"`auto` scores (.*?)\. ", README)[1])
    assert told == [*auto, *ppo, linucb[0], threshold[0]]


@pytest.mark.parametrize(("users", "hold"), [(8, 300), (16, 300), (32, 300), (32, 900)])
def test_admission(users, hold):
    stock, ours = admitted(users, hold, "lru"), admitted(users, hold, "auto")
    rival = admitted(users, hold, "return_time+cap(limit=9)")["over lru's"]
    exact = [str(hold), stock["turns"], " ".join([ours["over lru's"], ours["by seed"]]), rival]
    told = re.search(rf"\| {users} \|( {hold} s.*)", README)[1].split("|")
    assert list(map(numbers, told[:4])) == list(map(numbers, exact))
    tails = [numbers(row["TTFT p99"])[0] for row in (stock, ours)]
    assert numbers(told[4]) == pytest.approx(tails, abs=0.501)


def test_eviction_on_generated_traffic():
    (auto,) = rows("Deployment: the 20 mixes", agent="auto")
    told = cells_after("The paper's 20 mixes")
    assert_rounds_to(told[2] + told[3], numbers(auto["gain on lru"] + auto["gain on the baseline"]))
    pools = [row["gain of return_time"] for row in rows("Pool sizes")]
    assert_rounds_to(cells_after("The same, for `return_time`")[2], span(pools))
    (ours,), (arc,) = (
        rows("Deployment: users who wait", scale="1.00", agent=name) for name in ("auto", "arc")
    )
    gain, told = numbers(ours["gain on lru"]), cells_after("The same")
    assert_rounds_to(told[2] + told[3], [*gain, gain[0] - numbers(arc["gain on lru"])[0]])
    (auto,) = rows("Servers drawn at random", agent="auto")
    exact = [numbers(auto[key])[0] for key in ("worst", "best", "mean gain on lru")]
    assert_rounds_to(cells_after("300 servers drawn at random")[2], exact)
    models = rows("Models: the 20 mixes")
    gains = [row["gain of auto"] for row in models]
    told = re.search(r"seven models' layouts.*?294,912 \|(.*?), and (.*?) on Qwen", README)
    assert_rounds_to(f"{told[1]} {told[2]}", [*span(gains), numbers(gains[0])[0]])


@pytest.mark.parametrize(
    ("name", "section"), [("chats", "The conversation trace"), ("agents", "The agent trace")]
)
def test_eviction_on_public_traces(name, section):
    told, found = cells_after(f"A public trace of {name}"), rows(section, part="whole")
    for column, start in (("auto's", 2), ("serial: auto's", 8)):
        gains = [row[f"{column} gain on lru / baseline"] for row in found]
        assert_rounds_to(told[start] + told[start + 1], span(gains) + span(gains, 1))
