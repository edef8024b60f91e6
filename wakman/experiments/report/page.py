"""A study as one HTML file that needs no network, with its figures and tables as files too."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from statistics import fmean
from typing import Any, NamedTuple

from wakman.display.drawing import drawing, room_for, svg_of
from wakman.display.html import render_html
from wakman.display.plain_text import printable
from wakman.display.rows import Row
from wakman.display.table import Table
from wakman.display.timeline import SIZE, draw_timeline
from wakman.experiments.report import figures, scores, service_tables, tables
from wakman.experiments.report.cautions import (
    extrapolations,
    overload,
    source_of_prefill,
    source_of_times,
)
from wakman.experiments.report.load_curves import load_figure, load_panels
from wakman.experiments.report.service import ServiceSummary, batched_rows
from wakman.experiments.report.speeds import SpeedSummary, summary_of
from wakman.experiments.report.study import Study
from wakman.experiments.report.summary import Summary
from wakman.experiments.report.triangle import triangle_figure
from wakman.experiments.report.verdict import Verdict, verdict_on
from wakman.traffic.generating.workload import is_mix

SCORES = "scores.csv"

_SECTIONS = (
    *("service", "load", "ranking", "workloads", "triangle", "timeline", "kinds", "pools"),
    *("curves", "drivers", "scores", "scenarios", "profiles"),
)
_MAX_LINES = _MAX_PANELS = 6
_MIN_MIXES = 3


class Section(NamedTuple):
    name: str
    """The stem of the section's file names."""
    title: str
    text: str
    figure: bytes | None = None
    table: Table | None = None


class Report:
    def __init__(self, study: Study) -> None:
        self._study, self._rows = study, study.tables
        self.summary = Summary(self._rows["results"], self._rows["arms"])
        results, arms = (batched_rows(self._rows[name]) for name in ("results", "arms"))
        suites = dict.fromkeys(str(each["suite"]) for each in study.records if "suite" in each)
        is_suite = bool(suites)
        by_score = is_suite or any(each.get("reward") == "speed" for each in study.records)
        self.service = summary_of(results, arms, by_score) if results else None
        """The summary of the runs in batched timing, which ranks by goodput, or None."""
        self._is_mixed = 0 < len(results) < len(self._rows["results"])
        self.overload = [] if is_suite else overload(results)  # A suite is overloaded on purpose.
        self.warnings = extrapolations(study.records)
        self.notes = (self.service or self.summary).notes()
        if self.service:
            self.notes[:0] = source_of_times(study.records)
        if self.service and self.service.by_score:
            self.notes.append(self.service.definition())
        if is_suite:
            self.notes.append(f"The suite is {', or '.join(suites)}.")
        if any(record.get("held_out") for record in study.records):
            self.notes.append("Each seed is another part of the traffic that training did not see.")
        if any(row.get("prefill_seconds_saved") is not None for row in self._rows["results"]):
            self.notes.append(source_of_prefill(study.records))
            if any(row.get("prefill_seconds_saved") is None for row in self._rows["results"]):
                self.notes.append("It is left out where an older release made some of the runs.")
        if study.unfinished:
            self.notes.append(f"These runs did not finish: {'; '.join(study.unfinished)}.")

    @property
    def verdicts(self) -> list[Verdict]:
        """Return a verdict on each learner that these runs trained."""
        summary, rows = self.service or self.summary, self._rows["results"]
        autos = {row["run"]: row["agent"] for row in rows if row["name"] == "auto"}
        pairs = {row["agent"]: autos.get(row["run"]) for row in rows if row["trained"] is not None}
        assumed = sorted(
            {str(key) for run in self._study.records for key in run.get("assumed", ())}
        )
        return [
            verdict_on(summary, learner, auto, assumed)
            for learner, auto in pairs.items()
            if auto and {learner, auto} <= set(summary.agents)
        ]

    def text(self) -> str:
        """Return the report for a terminal, without the `warnings`, which belong on stderr."""
        if self.service:
            parts = [_lines(self.overload)]
            if self.service.by_score:
                parts.append(scores.score_table(self.service).text(header_width=8))
            else:
                parts.append(service_tables.text(self.service))
            parts.append(_lines([self.service.answer(), *self.notes]))
            if self._is_mixed:
                parts.append(self._hit_rates_text(self.summary.notes()))
        else:
            parts = [self._hit_rates_text(self.notes)]
        return "\n\n".join(filter(None, [*parts, _lines([each.text for each in self.verdicts])]))

    def files(self) -> dict[str, str | bytes]:
        sections = list(self._sections())
        files: dict[str, str | bytes] = {}
        for name, _, _, figure, table in sections:
            if figure:
                files[f"figures/{name}.svg"] = figure
            if table:
                files |= {f"tables/{name}.csv": table.csv(), f"tables/{name}.md": table.markdown()}
        answer, facts = (self.service or self.summary).answer(), self._facts()
        values: dict[str, Any] = {"answer": answer, "sections": sections, "facts": facts}
        values |= {"notes": self.notes, "verdicts": self.verdicts}
        values |= {"overload": self.overload, "warnings": self.warnings}
        values["has_service"] = bool(self.service)
        return files | {
            "report.html": render_html("experiments/report/report.html.jinja", **values)
        }

    @staticmethod
    def possible_files() -> set[str]:
        forms = ("figures/{}.svg", "tables/{}.csv", "tables/{}.md")
        return {"report.html", SCORES, *(each.format(name) for name in _SECTIONS for each in forms)}

    def _hit_rates_text(self, notes: Sequence[str]) -> str:
        parts = [tables.hit_rates(self.summary).text(), tables.ranking(self.summary).text()]
        return "\n\n".join([*parts, _lines([self.summary.answer(), *notes])])

    def _sections(self) -> Iterator[Section]:
        summary, title, text = self.summary, "Ranking", ""
        if self.service:
            service = [
                Section("service", "Ranking", "", None, service_tables.ranking(self.service))
            ]
            if self.service.by_score or (self.service.has_scores and len(summary.workloads) > 1):
                place = not self.service.by_score
                service[place:place] = self._scores(self.service)
            yield from service
            yield self._load(self.service)
            notes = summary.notes() if self._is_mixed else summary.definitions()
            title, text = "Ranking by hit rate", " ".join([summary.answer(), *notes])
        figure = figures.ranking_figure(summary)
        yield Section("ranking", title, text, figure, tables.ranking(summary))
        text = "Where each agent wins and loses. The table has the hit rates."
        if self.service and not self._is_mixed:
            figure = scores.service_map(self.service)
        else:
            figure = figures.regret_map(summary)
        table = tables.hit_rates(summary)
        yield Section("workloads", "Agents against workloads", text, figure, table)
        yield from self._triangle()
        yield from self._timeline()
        if rows := self._compared("kinds"):
            table = tables.hit_rates_by("kind", rows, summary.ranked, pooled=True)
            text = "Over all workloads together. A trace's types are inferred. No agent sees any."
            yield Section("kinds", "Hit rate by type", text, figures.kinds_figure(table), table)
        yield self._pools()
        if rows := self._rows["curves"]:
            text = (
                "The lead in training: in hits over the fixed arm whose shadow was leading, or in "
                "the reward over a fixed arm's run of the same episode. It includes the cost of "
                "exploring, which the held-out score does not. Each line is one run."
            )
            yield Section("curves", "Learning curves", text, figures.curves_figure(rows))
        yield from self._drivers()

    def _scores(self, service: ServiceSummary) -> Iterator[Section]:
        text = "" if service.by_score else service.definition()
        figure, table = scores.scores_figure(service), scores.score_table(service)
        yield Section("scores", "Scores", text, figure, table)
        if isinstance(service, SpeedSummary) and service.by_score:
            text = f"The other agents' scores are multiples of {service.rule}'s."
            table = scores.scenario_table(service)
            yield Section("scenarios", "Scores by scenario", text, None, table)
            if service.agents != [service.rule]:
                text = "A line that lies above another everywhere is the better agent's."
                figure = scores.profile_figure(service, _shown(service))
                yield Section("profiles", "Performance profiles", text, figure)

    def _load(self, service: ServiceSummary) -> Section:
        title, panels = "Throughput and TTFT against load", load_panels(service, _MAX_PANELS)
        table = service_tables.by_workload(service) if len(service.workloads) > 1 else None
        if not panels:
            text = "To draw this, add --multirun and load.users=8,16,24 or load.scale=0.7,1,1.3."
            return Section("load", title, text, None, table)
        text = "Means over the seeds. The table has every workload, with its intervals."
        if len(panels) > _MAX_PANELS:
            text += f" Only the first {_MAX_PANELS} of {len(panels)} settings are drawn."
        figure = load_figure(service, panels[:_MAX_PANELS], _shown(service))
        return Section("load", title, text, figure, table)

    def _triangle(self) -> Iterator[Section]:
        summary, best = self.summary, self.summary.contenders[0]
        mixes = {row["workload"]: row["mix"] for row in self._rows["results"]}
        places: dict[str, list[float]] = defaultdict(list)
        gains = (summary.rates[best] - summary.rates[summary.reference]).mean(1)
        for workload, gain in zip(summary.workloads, gains, strict=True):
            if is_mix(mixes[workload]):
                places[mixes[workload]].append(gain)
        if len(places) >= _MIN_MIXES:
            panels = {best: [fmean(values) for values in places.values()]}
            figure = triangle_figure(list(places), panels, f"Points above {summary.reference}")
            text = "The first agent's gain. The nearer a corner, the more traffic of that type."
            yield Section("triangle", "The triangle of mixes", text, figure)

    def _timeline(self) -> Iterator[Section]:
        """Yield the timeline of the trace that was shared among the most policies."""
        traces: dict[tuple[str, int], dict[str, list[Row]]] = defaultdict(dict)
        for row in self._compared("timeline"):
            rows = traces[row["workload"], row["seed"]].setdefault(row["agent"], [])
            if not rows or rows[0]["run"] == row["run"]:  # Runs differ in their bins and choices.
                rows.append(row)
        if not traces:
            return
        used = {
            key: sum(len({row["policy"] for row in rows}) for rows in agents.values())
            for key, agents in traces.items()
        }
        workload, seed = max(used, key=used.__getitem__)
        found = traces[workload, seed]
        switching = [name for name in found if len({row["policy"] for row in found[name]}) > 1]
        shown = [name for name in _shown(self.summary, switching) if name in found]
        with drawing(SIZE[0] + room_for(shown), SIZE[1]) as figure:
            draw_timeline(figure, {agent: found[agent] for agent in shown})
            svg = svg_of(figure)
        text = f"Traffic, hit rate and governing policy on {workload}, with seed {seed}."
        for agent in shown:
            if len(self.summary.by_training_seed(agent)) > 1:
                text += f" {agent} is that of training seed {found[agent][0]['trained']}."
        yield Section("timeline", "Timeline", text, svg)

    def _pools(self) -> Section:
        title, rows = "Hit rate against pool size", self._compared("results")
        sizes: dict[str, set[int]] = defaultdict(set)
        for row in rows:
            sizes[row["mix"]].add(row["cache_tokens"])
        text = "Means over all workloads and seeds."
        if any(
            len(found) < len(set.union(*sizes.values())) or len(found) < 2
            for found in sizes.values()
        ):
            rows = self._compared("pools")
            if not rows:
                text = "To draw this, sweep cache.tokens, or run compare with pool_factors=[0.5,2]."
                return Section("pools", title, text)
            rows = [row for row in rows if row["workload"] == rows[0]["workload"]]
            text = f"On {rows[0]['workload']}, with seed {rows[0]['seed']}."
        rows.sort(key=lambda row: row["cache_tokens"])
        table = tables.hit_rates_by("cache_tokens", rows, self.summary.ranked, pooled=False)
        figure = figures.pools_figure(table, _shown(self.summary))
        return Section("pools", title, text, figure, table)

    def _drivers(self) -> Iterator[Section]:
        shares: dict[str, dict[str, list[float]]] = defaultdict(lambda: defaultdict(list))
        for row in self._rows["drivers"]:
            shares[row["feature"]][row["agent"]].append(100 * row["changed_share"])
        agents = list(dict.fromkeys(row["agent"] for row in self._rows["drivers"]))
        rows: list[list[Any]] = [
            [name, *(fmean(found[agent] or [0]) for agent in agents)]
            for name, found in shares.items()
        ]
        if not rows:
            return
        table = Table(["feature", *agents], sorted(rows, key=lambda row: -sum(row[1:])))
        title = "What drives the learned selectors"
        if any(table.rows[0][1:]):
            text = "Each feature in turn is shuffled among the observations of this comparison."
            yield Section("drivers", title, text, figures.drivers_figure(table), table)
        else:
            yield Section("drivers", title, "No one feature changes any choice on this traffic.")

    def _compared(self, table: str) -> list[Row]:
        workloads, seeds = set(self.summary.workloads), set(self.summary.seeds)
        return [
            row
            for row in self._rows[table]
            if row["workload"] in workloads and row["seed"] in seeds
        ]

    def _facts(self) -> dict[str, str]:
        records = self._study.records
        swept = [record for record in records if "jobs" in record]

        def listed(values: list[object]) -> str:
            return "; ".join(dict.fromkeys(printable(str(value)) for value in values if value))

        facts = {
            "Command": listed([record.get("command") for record in swept or records]),
            "Engine": listed([record.get("engine") for record in records]),
            "Timing": listed([record.get("timing") for record in records]),
            "Costs": listed([record.get("costs") for record in records]),
            "Pool": listed([f"{row['cache_tokens']:,} tokens" for row in self._rows["results"]]),
            "Block size": listed([record.get("block_size") for record in records]),
            "Seeds": ", ".join(map(str, self.summary.seeds)),
            "wakman": listed([record.get("wakman") for record in records]),
            "Commit": listed([record.get("commit") for record in records]),
        }
        return {name: value for name, value in facts.items() if value}


def _shown(summary: Summary, favoured: Sequence[str] = ()) -> list[str]:
    """Return as many agents as one chart can hold, best first."""
    ranked = summary.ranked
    wanted = [summary.contenders[0], summary.reference, *favoured, *ranked]
    chosen = [name for name in dict.fromkeys(wanted) if name in ranked][:_MAX_LINES]
    return sorted(chosen, key=ranked.index)


def _lines(sentences: Sequence[str]) -> str:
    return "\n".join(map(printable, sentences))
