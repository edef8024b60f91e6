"""One conversation with a tool, as each API and each logger writes it."""

import json
import shutil
from copy import deepcopy
from functools import reduce
from operator import getitem
from pathlib import Path

from logs import lines, save

from wakman.errors import WakmanError
from wakman.rig.in_process import WEIGHTLESS_MODEL
from wakman.traffic.converting.chat_logs import Converter

MARKER = "zebra-marker-7391"
SECONDS, DATE = 1_760_000_000, "2025-10-09T08:53:20Z"
RULES, ASKED = f"You keep the tide tables of {MARKER}.", "When is high water?"
THOUGHT, FOUND, REPLY = "The table knows.", "06:12 and 18:40", "At twelve past six."
ARGUMENTS = {"port": "Århus"}
FUNCTION = {"name": "tides", "description": "Look up a port", "parameters": {"type": "object"}}

TEMPLATE = """\
{% for tool in tools or [] %}[tool {{ tool | tojson }}]{% endfor %}
{% for message in messages if message.role in ('system', 'user', 'assistant', 'tool') %}
[{{ message.role }}{{ message.tool_call_id }}{{ message.name }}|{{ message.reasoning_content }}|\
{{ message.content }}{% for call in message.tool_calls or [] %}\
{{ call | tojson(sort_keys=true) }}{% endfor %}]\
{% endfor %}
{% if add_generation_prompt %}[assistant{{ enable_thinking }}{{ reasoning_effort }}{% endif %}"""
PROMPT = (
    f"[tool {json.dumps({'type': 'function', 'function': FUNCTION})}]"
    f"[system||{RULES}][user||{ASKED}][assistant|{THOUGHT}|"
    '{"function": {"arguments": {"port": "Århus"}, "name": "tides"}, "id": "c1", '
    f'"type": "function"}}][toolc1||{FOUND}][assistant'
)
LENGTH = len(PROMPT.encode())

CALL = {"name": "tides", "arguments": json.dumps(ARGUMENTS)}
MESSAGES = [
    {"role": "system", "content": RULES},
    {"role": "user", "content": ASKED},
    {
        "role": "assistant",
        "content": None,
        "reasoning_content": THOUGHT,
        "tool_calls": [{"id": "c1", "type": "function", "function": CALL}],
    },
    {"role": "tool", "tool_call_id": "c1", "content": FOUND},
]
TOOLS = [{"type": "function", "function": FUNCTION}]
CHAT = {"model": "m", "messages": MESSAGES, "tools": TOOLS}
USAGE = {"prompt_tokens": LENGTH, "completion_tokens": len(REPLY)}

ANTHROPIC = {
    "model": "m",
    "max_tokens": 4000,
    "thinking": {"type": "enabled", "budget_tokens": 2000},
    "system": [
        {"type": "text", "text": "x-anthropic-billing-header: cch=71f;"},
        {"type": "text", "text": RULES[:9]},
        {"type": "text", "text": RULES[9:], "cache_control": {"type": "ephemeral"}},
    ],
    "tools": [{"name": "tides", "description": "Look up a port", "input_schema": {}}],
    "messages": [
        {"role": "user", "content": ASKED},
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": THOUGHT, "signature": "s"},
                {"type": "tool_use", "id": "c1", "name": "tides", "input": ARGUMENTS},
            ],
        },
        {
            "role": "user",
            "content": [{"type": "tool_result", "tool_use_id": "c1", "content": FOUND}],
        },
    ],
}
ITEMS = [
    {"role": "user", "content": [{"type": "input_text", "text": ASKED}]},
    {"type": "reasoning", "content": [{"type": "reasoning_text", "text": THOUGHT}]},
    {"type": "function_call", "call_id": "c1", **CALL},
    {"type": "function_call_output", "call_id": "c1", "output": FOUND},
]
RESPONSES = {"model": "m", "instructions": RULES, "input": ITEMS}
RESPONSES["tools"] = [{"type": "function", **FUNCTION}]
OUTPUT = [
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": REPLY}]}
]

PARTS = [
    {"role": "user", "parts": [{"type": "text", "content": ASKED}]},
    {
        "role": "assistant",
        "parts": [
            {"type": "reasoning", "content": THOUGHT},
            {"type": "tool_call", "id": "c1", "name": "tides", "arguments": ARGUMENTS},
        ],
    },
    {"role": "user", "parts": [{"type": "tool_call_response", "id": "c1", "response": FOUND}]},
]
ATTRIBUTES = {
    "gen_ai.operation.name": "chat",
    "gen_ai.request.model": "m",
    "gen_ai.system_instructions": [{"type": "text", "content": RULES}],
    "gen_ai.input.messages": PARTS,
    "gen_ai.tool.definitions": RESPONSES["tools"],
    "gen_ai.usage.input_tokens": LENGTH,
    "gen_ai.usage.cache_read.input_tokens": 16,
    "gen_ai.output.messages": [{"role": "assistant", "parts": [{"content": REPLY}]}],
}
NUMBERED = {
    "llm.request.type": "chat",
    "gen_ai.request.model": "m",
    "gen_ai.prompt.10.role": "tool",
    "gen_ai.prompt.10.tool_call_id": "c1",
    "gen_ai.prompt.10.content": FOUND,
    "gen_ai.prompt.0.role": "system",
    "gen_ai.prompt.0.content": RULES,
    "gen_ai.prompt.1.role": "user",
    "gen_ai.prompt.1.content": json.dumps([{"type": "text", "text": ASKED}]),
    "gen_ai.prompt.2.role": "assistant",
    "gen_ai.prompt.2.reasoning": THOUGHT,
    **{f"gen_ai.prompt.2.tool_calls.0.{key}": text for key, text in (CALL | {"id": "c1"}).items()},
    **{f"llm.request.functions.0.{key}": text for key, text in FUNCTION.items()},
    **{f"gen_ai.usage.{key}": count for key, count in USAGE.items()},
}


def packed(values):
    """The values, with each list and object as JSON within a string."""
    return {k: json.dumps(v) if isinstance(v, dict | list) else v for k, v in values.items()}


def typed(value):
    if isinstance(value, dict):
        return {"kvlistValue": {"values": [{"key": k, "value": typed(value[k])} for k in value]}}
    if isinstance(value, list):
        return {"arrayValue": {"values": list(map(typed, value))}}
    return {"intValue" if isinstance(value, int) else "stringValue": str(value)}


def otlp(*attributes, keys=("resourceSpans", "scopeSpans", "spans", "startTimeUnixNano")):
    pairs = (typed(each)["kvlistValue"]["values"] for each in attributes)
    spans = [{keys[3]: f"{SECONDS}000000000", "attributes": each} for each in pairs]
    return {keys[0]: [{keys[1]: [{keys[2]: spans}]}]}


def litellm(call_type, **fields):
    return {"call_type": call_type, "startTime": SECONDS, "model": "m", **USAGE, **fields}


def langfuse(given, **fields):
    known = {"type": "GENERATION", "createdAt": "2025-10-10T00:00:00Z", "startTime": DATE}
    usage = {"input": LENGTH, "output": len(REPLY), "unit": "TOKENS"}
    return known | {"model": "m", "input": given, "usage": usage, **fields}


CHATS = {
    "chat": {"timestamp": DATE, "request": CHAT, "response": {"usage": USAGE}},
    "developer": {
        "timestamp": DATE,
        **CHAT | {"messages": [MESSAGES[0] | {"role": "developer"}, *MESSAGES[1:]]},
        "usage": USAGE,
    },
    "litellm": litellm("acompletion", messages=MESSAGES, model_parameters={"tools": TOOLS}),
    "litellm spend": packed(litellm("completion", messages={}, proxy_server_request=CHAT)),
    "langfuse": langfuse({"messages": MESSAGES, "tools": TOOLS}),
    "langfuse page": {"data": [langfuse(MESSAGES, modelParameters={"tools": TOOLS})], "meta": {}},
    "wrapped input": {"timestamp": DATE, "input": json.dumps(CHAT), "usage": USAGE},
    "langchain": langfuse([*MESSAGES, {"role": "tool", "content": TOOLS[0]}]),
    "langfuse blob": packed(
        {
            "type": "GENERATION",
            "start_time": "2025-10-09 08:53:20.000000",
            "provided_model_name": "m",
            "input": {"messages": [MESSAGES[0], *PARTS], "tools": TOOLS},
            "output": {"role": "assistant", "content": REPLY},
            "usage_details": {"input": LENGTH - 16, "input_cached_tokens": 16, "output": 0},
        }
    ),
    "otlp": otlp(packed(ATTRIBUTES)),
    "otlp event": otlp(
        ATTRIBUTES, keys=("resourceLogs", "scopeLogs", "logRecords", "timeUnixNano")
    ),
    "console span": {"start_time": DATE, "attributes": packed(ATTRIBUTES)},
    "numbered span": {"timestamp": DATE, **packed(NUMBERED)},
    "text": {"timestamp": f"{SECONDS}000000", "model": "m", "input": PROMPT, "output": REPLY}
    | {"input_tokens": LENGTH},
    "litellm text": litellm("atext_completion", messages=[{"role": "user", "content": PROMPT}]),
    "langfuse text": langfuse(PROMPT),
    "text span": otlp(
        {
            **ATTRIBUTES,
            "gen_ai.operation.name": "text_completion",
            "gen_ai.input.messages": [{"parts": [{"type": "text", "content": PROMPT}]}],
        }
    ),
}
"""Each of these rows has `PROMPT` and `REPLY`, and states the prompt's length."""

CACHED = {"cache_read_input_tokens": LENGTH - 9, "cache_creation_input_tokens": 5}
FOR_VLLM = {
    "anthropic": {
        "timestamp": DATE,
        "request": ANTHROPIC,
        "response": {
            "type": "message",
            "content": [{"type": "text", "text": REPLY}],
            "usage": {"input_tokens": 4, **CACHED},
        },
    },
    "responses": {
        "request": RESPONSES,
        "response": {"created_at": SECONDS, "output": OUTPUT, "usage": {"input_tokens": LENGTH}},
    },
    "litellm anthropic": litellm(
        "anthropic_messages",
        messages=[MESSAGES[0], *ANTHROPIC["messages"]],
        model_parameters={"tools": ANTHROPIC["tools"], "system": RULES},
        response={"choices": [], "usage": USAGE | CACHED},
    ),
    "litellm responses": litellm("aresponses", messages=ITEMS, model_parameters=RESPONSES),
    "langfuse anthropic": langfuse(ANTHROPIC),
    "langfuse responses": langfuse({"input": [MESSAGES[0], *ITEMS], "tools": RESPONSES["tools"]}),
}
"""So does each of these, which only vLLM renders."""


def byte_model(folder, template=TEMPLATE):
    """A model with a token for each byte, which loads at once."""
    shutil.copytree(WEIGHTLESS_MODEL, folder)
    return save(Path(folder, "chat_template.jinja"), template).parent


def rows_and_findings(tokenizer, rows, **options):
    findings, converter = [], Converter(tokenizer, 1, "a secret of sixteen characters", **options)
    return list(converter.rows([save(Path("log"), lines(rows))], findings)), "\n".join(findings)


def as_text(prompt, reply=REPLY):
    return {"timestamp": DATE, "model": "m", "prompt": prompt, "completion_tokens": len(reply)}


def places_in(value, place=()):
    keys = value if isinstance(value, dict) else range(len(value)) if type(value) is list else ()
    for key in keys:
        yield (*place, key)
        yield from places_in(value[key], (*place, key))


def refusals_of_damaged(tokenizer, samples, rng, count, **options):
    """Convert rows with one value swapped for another, and count those that are refused."""
    scraps = [None, True, -1, 1e308, 10**400, "", "\ud800", MARKER, [], [[]], [MARKER], {}, "[{}]"]
    scraps += [[{}], {MARKER: 1}, [{"type": []}], [{"type": "text"}], [{"role": {}}], "null"]
    refused = 0
    for _ in range(count):
        row = deepcopy(samples[rng.integers(len(samples))])
        places = list(places_in(row))
        *outer, key = places[rng.integers(len(places))]
        reduce(getitem, outer, row)[key] = scraps[rng.integers(len(scraps))]
        try:
            _, said = rows_and_findings(tokenizer, [row], **options)
        except WakmanError as error:
            said, refused = str(error), refused + 1
        assert MARKER not in said
    return refused
