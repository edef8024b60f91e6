"""wakman compare: run policies and selectors on the same traffic.

workload=NAME     paper20 (the default), drift, ablations, random, small, a mix (70-0-30) or a .yaml
trace=PATH        a file or folder in place of a workload, read as `wakman analyze --help` tells
block_size=N      tokens a block; 16 for a workload, and inferred for a trace
replies=HOW       intact or rewritten: whether a reply comes back as it was generated
agents=[A,B]      policies, selectors, belady, infinite, or paths of selector files
arms=SET          what selectors choose from: all (the default), classic, paper, or a list
seeds=[0,1,2]     a workload gives a trace for each
warm_up=SHARE     leave this first part of the requests out of the hit rate (0)
cache=NAME        full (the default), or paper for the paper's sliding-window model
cache.tokens=N    the pool's usable size, for each group (524288)
timing=NAME       paced (the default) or serial
engine=NAME       sim (the default), vllm (with engine.model=MODEL, a real model) or server
engine.url=URL    of that server, whose cache is emptied for each run
extensions=[F]    Python files that register policies of your own
workers=N         processes for the simulator (one a core)
out=DIR           for results.csv and report.html (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

from joblib import cpu_count
from tqdm import tqdm

from wakman.agents.comparison import Comparison
from wakman.agents.evaluation import make_agent
from wakman.conf.schema import Compare
from wakman.extensions import load_extensions
from wakman.policies.registry import parse_arms
from wakman.report.page import render_page
from wakman.report.results import results_csv
from wakman.report.summary import Summary
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import RunFolder, provenance
from wakman.scripts.traffic import chosen_scenarios

_WORKLOAD_SEEDS = [0, 1, 2]


def run(invocation: Invocation) -> None:
    settings: Compare = invocation.settings
    load_extensions(settings.extensions)
    arms = parse_arms(settings.arms)
    agents = {name: make_agent(name, arms) for name in settings.agents}
    scenarios = chosen_scenarios(invocation)
    block_size = scenarios[0].traffic.block_size
    folder = RunFolder(invocation, ["results.csv", "arms.csv", "report.html"])

    comparison = Comparison(
        scenarios,
        settings.seeds or ([0] if settings.trace else _WORKLOAD_SEEDS),
        agents | {arm.name: arm for arm in arms},  # Regret needs every arm, listed or not.
        settings.cache.tokens,
        settings.timing,
        settings.engine,
        settings.extensions,
        settings.cache.layout(),
        settings.warm_up,
    )
    runs = comparison.run(settings.workers or cpu_count())
    results = list(tqdm(runs, total=len(comparison), unit="run", mininterval=1, leave=False))

    summary = Summary(results, settings.agents, [arm.name for arm in arms])
    print(summary.text())
    folder.write("results.csv", results_csv(row for row in results if row.agent in agents))
    folder.write("arms.csv", results_csv(row for row in results if row.agent in summary.arms))
    folder.record(arms=summary.arms, seeds=summary.seeds, block_size=block_size)
    shown = {
        "Command": provenance(invocation)["command"],
        "Engine": f"{settings.engine.name} {settings.engine.model or ''}",
        "Timing": settings.timing.name,
        "Pool": f"{settings.cache.tokens:,} tokens, in blocks of {block_size}",
        "Seeds": ", ".join(map(str, summary.seeds)),
    }
    folder.write("report.html", render_page(summary, shown))
    print(f"Wrote results.csv and report.html to {folder.path}")
