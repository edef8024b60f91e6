"""One log, and the ways in which it can be written."""

import csv
import io
import json
import re

import numpy as np

BLOCK = 16


def conversations(seed=0, count=25):
    """Mooncake rows in order of time, with each one's session and the row of its turn before."""
    rng, rows, ids = np.random.default_rng(seed), [], iter(range(10, 10**9))
    for session in range(count):
        seconds, tokens, chain, parent = rng.uniform(0, 300) * (session > 0), 40, [1, 2], None
        for _ in range(rng.integers(1, 6)):
            tokens += int(rng.integers(20, 90))
            chain = chain + [next(ids) for _ in range(tokens // BLOCK - len(chain))]
            partial = [next(ids)] if tokens % BLOCK else []
            output = int(rng.integers(16, 80))
            row = {"timestamp": round(1000 * seconds), "input_length": tokens}
            row |= {"output_length": output, "hash_ids": chain + partial}
            rows.append((row, session, parent))
            seconds, tokens, parent = seconds + rng.uniform(3, 40), tokens + output, row
    return sorted(rows, key=lambda entry: entry[0]["timestamp"])


TURNS = conversations()
ROWS = [row for row, _, _ in TURNS]


def lines(rows):
    return "".join(json.dumps(row) + "\n" for row in rows)


def table(rows, separator=",", spell=str):
    text = io.StringIO()
    writer = csv.writer(text, delimiter=separator, lineterminator="\n")
    writer.writerow(rows[0])
    writer.writerows((row | {"hash_ids": spell(row["hash_ids"])}).values() for row in rows)
    return text.getvalue()


def changed(**changes):
    """The rows, with a function of each of these fields in its place."""
    return [row | {name: change(row[name]) for name, change in changes.items()} for row in ROWS]


def bailian():
    """An id stands for a block's own tokens, so blocks of other prefixes share it."""
    numbers = {id(row): index for index, row in enumerate(ROWS)}
    children, names = {}, {}
    for row in ROWS:
        for before, block in zip([None, *row["hash_ids"]], row["hash_ids"], strict=False):
            if block not in names:
                names[block] = children[before] = children.get(before, -1) + 1
    return [
        {"chat_id": index, "parent_chat_id": numbers.get(id(parent), -1), "type": "text", "turn": 1}
        | row
        | {"timestamp": row["timestamp"] / 1000, "hash_ids": [names[i] for i in row["hash_ids"]]}
        for index, (row, _, parent) in enumerate(TURNS)
    ]


def weka(rows=ROWS):
    """One conversation, whose last ten requests are a subagent's."""

    def entry(row, origin=0):
        ids = row["hash_ids"][: row["input_length"] // BLOCK]
        lengths = {"in": row["input_length"], "out": row["output_length"]}
        return {"t": (row["timestamp"] - origin) / 1000, "type": "n", **lengths, "hash_ids": ids}

    origin = rows[-10]["timestamp"]
    nested = [entry(row, origin) for row in rows[-10:]]
    subagent = {"t": origin / 1000, "type": "subagent", "requests": nested}
    return {"block_size": BLOCK, "requests": [*map(entry, rows[:-10]), subagent]}


def dynamo(turns=TURNS):
    """Dynamo writes a record as each request ends, and its hashes take all 64 bits."""
    records = []
    for row, session, _ in turns:
        received, took = 1_780_000_000_000 + row["timestamp"], 30 * row["output_length"]
        replay = {"trace_block_size": BLOCK, "input_length": row["input_length"]}
        replay["input_sequence_hashes"] = [2**64 - i for i in row["hash_ids"]]
        request = {"request_received_ms": received, "output_tokens": row["output_length"]}
        record = {"schema": "dynamo.request.trace.v1", "event_type": "request_end"}
        record |= {"event_time_unix_ms": received + took}
        record |= {"agent_context": {"session_id": f"agent-{session}"}}
        records.append(record | {"request": request | {"total_time_ms": took, "replay": replay}})
    return sorted(records, key=lambda record: record["event_time_unix_ms"])


def new_parts():
    """Each turn has just the tokens that it adds to its session."""
    rows, ids = [], iter(range(10**6, 10**9))
    for row, session, parent in TURNS:
        if parent:
            tokens = row["input_length"] - parent["input_length"] - parent["output_length"]
            own = [next(ids) for _ in range(-(-tokens // BLOCK))]
            row = row | {"input_length": tokens, "hash_ids": own}
        rows.append(row | {"session_id": f"s{session}"})
    return rows


def facts(trace):
    """All that a trace holds, but for the names of its hashes."""
    _, firsts, numbers = np.unique(trace.hashes, return_index=True, return_inverse=True)
    arrays = (trace.arrival, trace.prompt_tokens, trace.output_tokens, firsts[numbers])
    return trace.block_size, *(array.tolist() for array in arrays)


def save(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def mutated(content, rng):
    scraps = [b'"', b",", b"\n", b"[", b"]", b"{", b"}", b"-", b".", b"e308", b"\0", b"\xff", b":"]
    scraps += [b"null", b"true", b"9" * 30, b'"requests":[', b"1e999", b'"\\ud800"', b"[]", b"{}"]
    for _ in range(rng.integers(1, 4)):
        scrap = scraps[rng.integers(len(scraps))]
        if rng.random() < 0.5 and (values := list(re.finditer(rb"\[[^\[\]]*\]|[\d.]+", content))):
            start, end = values[rng.integers(len(values))].span()
        else:
            start = rng.integers(len(content) + 1)
            end = start + rng.choice([0, 0, 1, 5, 40, len(content)])
        content = content[:start] + scrap * (rng.random() < 0.8) + content[end:]
    return content
