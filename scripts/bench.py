"""wakman bench: time our code against a peer, in turn, on the same traffic.

cases=[A,B]       lru (the default): the simulator against libCacheSim, in blocks a second
                  serving: vLLM with the plugin against stock, in requests a CPU second
trace=FILE        Mooncake JSON Lines or a recording; without it, an hour of the 30-30-40 mix
cache.tokens=N    the simulated pool's usable size (524288); serving has 100,000 blocks
selector=NAME     for serving (auto)
repeats=N         timed runs of each (9)
out=DIR           for bench.csv (a new folder in runs/)
overwrite=true    replace an earlier run in that folder
"""

import numpy as np

from wakman.conf.schema import Bench
from wakman.errors import unknown
from wakman.report.intervals import half_width
from wakman.report.results import rows_csv
from wakman.scripts import bench_replay, bench_serving
from wakman.scripts.invocation import Invocation
from wakman.scripts.run_folder import RunFolder
from wakman.scripts.traffic import chosen_traffic, scenarios_of
from wakman.traffic import Trace, generate

CASES = ("lru", "serving")


def run(invocation: Invocation) -> None:
    settings: Bench = invocation.settings
    for case in settings.cases:
        if case not in CASES:
            raise unknown("case", case, CASES)
    _, traffic, mix, *_ = scenarios_of(chosen_traffic(invocation))[0]
    trace = traffic if isinstance(traffic, Trace) else generate(traffic, 0, mix)
    folder, rows = RunFolder(invocation, ["bench.csv"]), []
    for case in settings.cases:
        if case == "serving":
            served = bench_serving.measure(trace, settings.repeats, settings.selector)
            ours, peer = served.ours, served.stock
            print(
                f"serving: the longest switch took {1000 * served.longest_switch:.1f} ms, "
                f"and the longest call to a policy {1000 * served.longest_call:.1f} ms; "
                f"in plain CPU time the ratio is {served.unscaled_ratio:.3f}"
            )
        else:
            ours, peer = bench_replay.measure(trace, settings.cache.tokens, settings.repeats)
        logs = np.log(ours / peer)
        low, high = np.exp(logs.mean() + np.array([-1, 1]) * half_width(logs))
        ratio = np.exp(logs.mean())
        speeds = {"ours": np.exp(np.log(ours).mean()), "peer": np.exp(np.log(peer).mean())}
        rows.append({"case": case, **speeds, "ratio": ratio, "low": low, "high": high})
        interval = f", with a 95% interval from {low:.3f} to {high:.3f}" if len(logs) > 1 else ""
        print(
            f"{case}: {speeds['ours']:,.0f} a second against {speeds['peer']:,.0f}; "
            f"the ratio is {ratio:.3f}{interval}"
        )
        folder.write("bench.csv", rows_csv(rows))
    folder.record()
    print(f"Wrote bench.csv to {folder.path}")
