"""Reads a file or a folder as traffic, whatever its format, and says what it inferred."""

import warnings
from collections import Counter
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from wakman.arrays import NONE, Bools, Int64s
from wakman.errors import WakmanError, require_positive, unknown
from wakman.progress import progress
from wakman.traffic.reading import agent_logs, clocks, inference, limits
from wakman.traffic.reading.agent_formats import AGENT_FORMATS
from wakman.traffic.reading.bad_rows import SKIP_HINT
from wakman.traffic.reading.chains import Prompts, chain_prompts, chain_with_replies
from wakman.traffic.reading.fields import NO_TIME, NUMBER, TIME_UNITS, check_time_unit, epoch_unit
from wakman.traffic.reading.formats import LOG_FORMATS, NO_HASHES
from wakman.traffic.reading.links import link_turns, sessions_of
from wakman.traffic.reading.logs import NO_TIMESTAMP, Blocks, Log
from wakman.traffic.reading.recordings import is_recording
from wakman.traffic.reading.replicas import REPLICAS, ReplicaTrace, read_replicas, tenants_of
from wakman.traffic.reading.signatures import agent_logs_among
from wakman.traffic.reading.sources import find_files
from wakman.traffic.reading.subagents import SUBAGENT_CLOCKS, choose_clocks
from wakman.traffic.reading.turns import TURNS, add_histories, find_parents, infer_turns
from wakman.traffic.recording.tenants import tenant_name
from wakman.traffic.trace import REPLIES, Trace

FORMATS = (*LOG_FORMATS, *AGENT_FORMATS, "recording")
START_GAP_SECONDS = 30.0

_WARNING = "Warning: "
_OTHER_START_GAPS = (3, 300)


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    """The options for reading a trace, as `read_trace` describes them. None means inferred."""

    format: str | None = None
    block_size: int | None = None
    time_unit: str | None = None
    chained: bool | None = None
    turns: str | None = None
    start_gap: float | None = None
    replies: str | None = None
    replicas: str | None = None
    subagent_clock: str | None = None
    skip_bad_rows: bool | None = None

    def __post_init__(self) -> None:
        choices = {"format": FORMATS, "turns": TURNS, "replies": REPLIES, "replicas": REPLICAS}
        for name, allowed in (choices | {"subagent_clock": SUBAGENT_CLOCKS}).items():
            if getattr(self, name) not in (None, *allowed):
                raise unknown(name, getattr(self, name), allowed)
        if self.time_unit is not None:
            check_time_unit(self.time_unit)
        if self.block_size is not None and not 0 < self.block_size <= limits.MAX_TOKENS:
            raise WakmanError(f"block_size must be above 0 and fit a prompt, not {self.block_size}")
        require_positive("start_gap", self.start_gap or 0, or_zero=True)


class Labels(NamedTuple):
    names: list[str]
    codes: Int64s
    """Each request's index into `names`, or NONE."""


@dataclass(frozen=True)
class LoadedTraffic:
    """The traces that were read from a log or from recordings, and what is known about them."""

    replicas: list[ReplicaTrace]
    """One replica for a log, and one for each recording."""
    findings: list[str]
    """The sentences that tell the user what was inferred, and what was left out."""
    labels: dict[str, Labels] = field(default_factory=dict)
    """Fields such as `tenant`, which no policy sees."""
    has_clock: bool = True
    """Whether the source has times. If not, the arrivals are made up."""
    tells_replies: bool = False
    """Whether the source has the replies' hashes, so that nothing is assumed about their return."""
    open_keys: dict[str, tuple[Any, ...]] = field(default_factory=dict)
    """The options that were guessed, each with its other values that suit the log as well."""
    has_delay: Bools | None = None
    """Which requests state their pauses, if the log states its conversations."""


def read_trace(path: str | Path, skip_bad_rows: bool = False, **options: Any) -> Trace:
    """Read the requests of a log or of one recording.

    Any doubt about the log's clock comes as a warning, and so does the count of rows left out.

    Args:
        path: A file, which may be gzipped, or a folder of files. The content tells the format.
        skip_bad_rows: Whether to leave out rows that cannot be used, instead of stopping.
        **options: Values that override what is inferred, as the keys of `wakman analyze` do:
            `format`, `block_size`, `time_unit`, `chained`, `turns`, `start_gap`, `replies`,
            `replicas` and `subagent_clock`.

    Returns:
        The requests in the order of their arrival, with a hash for each block.

    Raises:
        WakmanError: If an option is unknown, if `path` holds several recordings that are not
            merged, or if a file is unreadable, ambiguous or over a limit.
    """
    for name in options.keys() - vars(ReadOptions()).keys():
        raise unknown("option", name, vars(ReadOptions()))
    traffic = read_traffic(path, ReadOptions(**options, skip_bad_rows=skip_bad_rows))
    for finding in traffic.findings:
        if finding.startswith(_WARNING):
            warnings.warn(finding.removeprefix(_WARNING), stacklevel=2)
    if len(replicas := traffic.replicas) > 1:
        raise WakmanError(f"{path} holds {len(replicas)} recordings; name one, or merge replicas")
    return replicas[0].trace


@progress("Reading the trace")
def read_traffic(path: str | Path, options: ReadOptions | None = None) -> LoadedTraffic:
    path, options = Path(path), options or ReadOptions()
    findings: list[str] = []
    files = find_files(path, findings)
    if options.format != "recording" and (options.format or not any(map(is_recording, files))):
        unread: list[str] = []
        if formats := agent_logs_among(files, options.format, unread):
            # An agent names its notes after their content, so other files are only counted.
            if others := len(files) - len(formats):
                unread.append(f"Not read, as no agent's log: {others:,} of the files")
            return _read_agent_logs(path, formats, options, unread)
        return _read_log(path, files, options, findings)
    replicas = read_replicas(path, files, options.replicas == "merged", findings)
    told = {"block_size": replicas[0].trace.block_size, "time_unit": "s", "chained": True}
    told["skip_bad_rows"] = False
    for name in (*told, "turns", "start_gap", "replies", "subagent_clock"):
        if getattr(options, name) not in (None, told.get(name)):
            raise WakmanError(f"{path} is a recording, which leaves no room for {name}")
    tenants, codes = np.unique(tenants_of(replicas), return_inverse=True)
    labels = Labels(list(map(tenant_name, tenants.tolist())), codes)
    named = {"tenant": labels} if tenants.any() else {}
    return LoadedTraffic(replicas, findings, named, tells_replies=True)


def _read_agent_logs(
    path: Path, formats: dict[Path, str], options: ReadOptions, findings: list[str]
) -> LoadedTraffic:
    for name in ("time_unit", "chained", "turns", "start_gap", "replicas", "subagent_clock"):
        if getattr(options, name) is not None:
            raise WakmanError(f"{path} is a coding agent's log, which leaves no room for {name}")
    calls = agent_logs.read_calls(path, formats, bool(options.skip_bad_rows), findings)
    block_size = options.block_size or agent_logs.usual_block_size(calls)
    trace = agent_logs.trace_of(calls, block_size, options.replies, findings)
    findings[:0] = [
        f"{path}: {trace.outline()}",
        f"Read with format={' and '.join(sorted(set(formats.values())))} "
        f"({'as given' if options.format else 'from its fields'}), block_size={block_size} "
        f"({'as given' if options.block_size else 'chosen, since the log has no blocks'})",
    ]
    models, codes = np.unique([call.model or "unknown" for call in calls], return_inverse=True)
    labels = {"model": Labels(models.tolist(), codes)} if len(models) > 1 else {}
    replica = ReplicaTrace(path.absolute().name, trace)
    return LoadedTraffic([replica], findings, labels, tells_replies=not options.replies)


def _read_log(
    path: Path, files: list[Path], options: ReadOptions, findings: list[str]
) -> LoadedTraffic:
    if options.replicas:
        raise WakmanError(f"replicas applies to recordings, and {path} is a log")
    log, blocks, source = _usable_log(path, files, options)
    block_size, tells_replies = blocks.size, blocks.cover_replies and not options.replies
    findings += log.findings
    told = {"format": (log.agreed["format"], "as given" if options.format else "from its fields")}
    told["block_size"] = (block_size, source)
    if options.subagent_clock and not log.agents:
        raise WakmanError(f"{path}: subagent_clock applies to WEKA conversations")
    if any(agent.times for agent in log.agents):
        told["subagent_clock"] = _settle_clocks(log, options)

    prompts, order = log.prompts(), np.argsort(log.times, kind="stable")
    sample = inference.first_part(prompts, order, block_size)
    checked = order if options.chained else sample
    told["chained"] = _chaining(log, prompts, checked, block_size, options.chained)
    parents = find_parents(log, order)
    if np.any(parents != NONE):
        told["turns"] = _turns(log, prompts, parents, sample, block_size, options.turns)
        if told["turns"][0] == "new":
            tells_replies = False
            prompts = add_histories(log, prompts, parents, order, block_size)
            sample = inference.first_part(prompts, order, block_size)
    elif options.turns == "new":
        raise WakmanError(f"{path}: turns=new needs session_id or parent_chat_id to join turns by")

    unit, why, is_open = _time_unit(log, prompts, sample, block_size, options.time_unit)
    is_burst = bool(options.time_unit) and log.agreed["the time"] != NO_TIME
    if has_clock := is_burst or clocks.has_clock(log):
        told["time_unit"], seconds = (unit, why), clocks.logged_seconds(log, unit)
    else:
        seconds = clocks.made_up_seconds(log)
        findings.append(clocks.no_clock_warning(log))
    open_keys: dict[str, tuple[Any, ...]] = {}
    if is_open:
        findings.append(clocks.open_unit_warning(log, unit))
        open_keys["time_unit"] = ("s" if unit == "ms" else "ms",)
    clocks.add_delays(log, seconds, unit, parents, has_clock)
    if log.delays:
        findings.append(f"{len(log.delays):,} turns have a delay, counted from a reply's end")
    rows, conversations = log.optional("conversation")
    if np.any(conversations) and not epoch_unit(log.times.min()):
        gap = START_GAP_SECONDS if options.start_gap is None else options.start_gap
        seconds[rows] += gap * conversations
        told["start_gap"] = (f"{gap:g}", "seconds between conversations, which share no clock")
        if options.start_gap is None:
            open_keys["start_gap"] = _OTHER_START_GAPS
    elif options.start_gap is not None:
        raise WakmanError(f"{path}: start_gap applies to WEKA conversations that share no clock")
    elif len(files) > 1 and not len(rows):
        findings.append(f"The {len(files):,} files are taken to share their ids and their clock")

    order = np.argsort(seconds, kind="stable")
    if not seconds[order[-1]] <= limits.MAX_SECONDS:
        raise WakmanError(
            f"{log.place(order[-1])}: its timestamp is more than a year after that of "
            f"{log.place(order[0])}, in {unit}; mend the line, or set time_unit"
        )
    try:
        chained = seconds[order].round(6), prompts.take(order), block_size
        if tells_replies:
            trace = chain_with_replies(*chained)
        else:
            trace = chain_prompts(*chained, options.replies or "intact")
    except WakmanError as error:
        raise WakmanError(f"{path}: {error}") from None
    turns = link_turns(log, trace, order, clocks.delays_per_second(log, unit))
    trace = replace(trace, turns=turns, sessions=sessions_of(log, order))
    choices = (f"{name}={value} ({why})" for name, (value, why) in told.items())
    findings[:0] = [f"{path}: {trace.outline()}", f"Read with {', '.join(choices)}"]
    if tells_replies:
        findings.append("The ids cover the replies too, so they tell which replies return")
    if tenants := (labels := _labels(log, order)).get("tenant"):
        trace = replace(trace, tenants=tenants.codes, tenant_names=dict(enumerate(tenants.names)))
    replica = ReplicaTrace(path.absolute().name, trace)
    has_delay = None if trace.turns is None else ~np.isnan(log.measured("delay"))[order]
    return LoadedTraffic(
        [replica], findings, labels, has_clock, tells_replies, open_keys, has_delay
    )


def _usable_log(path: Path, files: list[Path], options: ReadOptions) -> tuple[Log, Blocks, str]:
    """Return a log in which every row suits the others, its blocks, and how those are known."""
    log = Log(files, options.format, options.block_size, bool(options.skip_bad_rows))
    if not len(log):
        raise WakmanError(f"{path} holds no requests")
    if not log.id_counts.any():
        raise WakmanError(f"{log.place(0)}: {NO_HASHES}")
    blocks, source = inference.choose_blocks(log, options.block_size)
    misfits, fault = np.flatnonzero(~inference.fitting(log, blocks)), ""
    is_timed = log.agreed["the time"] != NO_TIME
    if len(misfits):
        row, prompts = misfits[0], log.prompts()
        sizes = log.id_counts[row], prompts.prompt_tokens[row], prompts.output_tokens[row]
        fault = f"{log.place(row)}: {blocks.misfit(*sizes)}; mend the line, or set block_size"
        if 2 * len(misfits) > len(log):  # Then the size is at fault, and not the rows.
            raise WakmanError(fault)
    elif is_timed and len(untimed := log.optional("untimed")[0]):
        fault = f"{log.place(untimed[0])}: {NO_TIMESTAMP}"
    if fault:
        if not options.skip_bad_rows:
            raise WakmanError(fault + SKIP_HINT)
        del log  # The two readings need not fit in memory together.
        log = Log(files, options.format, options.block_size, True, blocks, is_timed)
    return log, blocks, source


def _turns(
    log: Log, prompts: Prompts, parents: Int64s, sample: Int64s, block_size: int, given: str | None
) -> tuple[str, str]:
    if given:
        return given, "as given"
    if log.agreed.get("whole_turns"):
        return "whole", "as stated"
    if LOG_FORMATS[format := log.agreed["format"]].has_whole_turns:
        return "whole", f"as {format} has them"
    return infer_turns(log, prompts, parents, sample, block_size), "from the ids and lengths"


def _time_unit(
    log: Log, prompts: Prompts, sample: Int64s, block_size: int, given: str | None
) -> inference.TimeUnit:
    if log.agreed["the time"] not in (NUMBER, NO_TIME):
        return inference.TimeUnit("s", "from dates")
    if given:
        return inference.TimeUnit(check_time_unit(given), "as given")
    return inference.infer_time_unit(log, prompts, sample, block_size)


def _settle_clocks(log: Log, options: ReadOptions) -> tuple[str, str]:
    """Put the subagents' requests on their conversations' clocks. Return how, and why."""
    if given := options.subagent_clock:
        log.set_clocks({agent.conversation: given for agent in log.agents})
        return given, "as given"
    unit = check_time_unit(options.time_unit or log.agreed.get("time_unit", "s"))
    chosen = choose_clocks(log.agents, TIME_UNITS[unit])
    log.set_clocks(chosen)
    (usual, _), *others = Counter(chosen.values()).most_common()
    exceptions = "".join(
        f", but {clock} in {count:,} of {len(chosen):,}" for clock, count in others
    )
    return usual, f"from the subagents' starts and durations{exceptions}"


def _chaining(
    log: Log, prompts: Prompts, rows: Int64s, block_size: int, given: bool | None
) -> tuple[str, str]:
    """Return whether the log's ids are chained, and why. The reader chains them either way."""
    if given is False:
        return "false", "as given, so each id is joined to its prefix"
    row = inference.first_unchained(prompts, rows, block_size)
    if row is None:
        return "true", "an id has one prefix"
    if given:
        raise WakmanError(
            f"{log.place(row)}: an id follows another prefix than it did before, so the ids are "
            "not chained; set chained=false"
        )
    return "false", "so each id is joined to its prefix"


def _labels(log: Log, order: Int64s) -> dict[str, Labels]:
    labels = {}
    for name, names in log.label_names.items():
        codes = np.full(len(log), NONE)
        codes.put(*log.optional(name))
        labels[name] = Labels(list(names), codes[order])
    return labels
