"""`wakman convert` with vLLM's own front end, and the chat template alone against that."""

import asyncio
import json
import logging
import socket
from pathlib import Path

import numpy as np
import pytest
from chat_logs import (
    ANTHROPIC,
    ASKED,
    CHATS,
    DATE,
    FOR_VLLM,
    FUNCTION,
    ITEMS,
    LENGTH,
    MARKER,
    MESSAGES,
    OUTPUT,
    PROMPT,
    REPLY,
    RESPONSES,
    RULES,
    TEMPLATE,
    as_text,
    byte_model,
    refusals_of_damaged,
    rows_and_findings,
)
from logs import lines, save

from wakman import api
from wakman.errors import WakmanError
from wakman.rig import renderer
from wakman.traffic import read_trace
from wakman.traffic.converting.templates import load_tokenizer

pytestmark = [pytest.mark.vllm, pytest.mark.no_engine]

TEMPLATE_OF_PARTS = TEMPLATE.replace("'tool')", "'tool', 'developer')").replace(
    "{{ message.content }}",
    "{% if message.content is string %}{{ message.content }}{% else %}"
    "{% for part in message.content %}({{ part.text }}{{ part.name }}){% endfor %}{% endif %}",
)


def converter_for(folder):
    tokenizer, by_vllm = load_tokenizer(str(folder)), renderer.VllmRenderer(str(folder), []).tokens
    return tokenizer, {"by_vllm": by_vllm}


@pytest.fixture(scope="module")
def both(tmp_path_factory):
    return converter_for(byte_model(tmp_path_factory.mktemp("bytes") / "model"))


@pytest.fixture
def converted(both):
    return lambda *rows: rows_and_findings(both[0], rows, **both[1])


@pytest.fixture(autouse=True)
def in_a_new_folder(tmp_path, monkeypatch, own_environment):
    monkeypatch.chdir(tmp_path)


def entry(**request):
    return {"timestamp": DATE, "request": {"model": "m", **request}, "output": REPLY}


def text(words):
    return {"type": "text", "text": words}


@pytest.mark.parametrize("name", CHATS | FOR_VLLM)
def test_each_format_gives_the_whole_prompt_and_checks_its_length(converted, name):
    sample = (CHATS | FOR_VLLM)[name]
    (row, expected), said = converted(sample, as_text(PROMPT))
    assert row == expected and said == ""
    _, said = converted(json.loads(json.dumps(sample).replace(ASKED, "?")))
    assert f"states {LENGTH} tokens, and convert counts {LENGTH - len(ASKED) + 1}" in said


@pytest.mark.parametrize("template", [TEMPLATE, TEMPLATE_OF_PARTS], ids=["text", "parts"])
def test_the_template_alone_gives_the_tokens_of_vllm(template):
    system, user, assistant, tool = MESSAGES
    developer = {"role": "developer", "content": [text("Be brief."), text("Be kind.")]}
    broken = {"id": "c2", "type": "function", "function": {"name": "f", "arguments": "{no"}}
    conversations = [
        MESSAGES,
        [developer, user],
        [system, user, developer, user],
        [{"role": "system", "content": "x-anthropic-billing-header: 1\nThe rest."}, user],
        [{"role": "system", "content": [text("x-anthropic-billing-header"), text("a")]}, user],
        [user | {"content": [text("a"), text(""), "b", {"type": "image_url"}], "name": "Ann"}],
        [user, assistant | {"reasoning": "Newer.", "tool_calls": [broken]}, tool],
        [user, assistant | {"content": "So.", "tool_calls": []}, user | {"reasoning_content": "x"}],
        [user, {"role": "assistant", "refusal": "No."}, user | {"content": "\ud800"}],
        [user, tool | {"content": [text("a"), text("b")]}],
        [user, tool | {"content": [{"type": "tool_reference", "name": "tides"}]}],
    ]
    options = [
        {"tools": [{"function": {"strict": True, "name": "f", "own": 1}, "type": "function"}]},
        {"tools": [{"type": "function", "function": FUNCTION, "defer_loading": True}]},
        {"reasoning_effort": "none"},
        {"chat_template_kwargs": {"enable_thinking": None}},
        {"reasoning_effort": "low", "chat_template_kwargs": {"enable_thinking": False}},
        {"chat_template_kwargs": {"add_generation_prompt": False, "chat_template": "{{ 7 }}"}},
        {"add_generation_prompt": False, "max_tokens": 10**9, "tool_choice": "required"},
        {"continue_final_message": True},
    ]
    rows = [entry(messages=each) for each in conversations]
    rows += [entry(messages=[system, user], **each) for each in options]
    tokenizer, by_vllm = converter_for(byte_model("model", template.replace("sort_keys=true", "")))
    theirs, said = rows_and_findings(tokenizer, rows, **by_vllm)
    assert "not valid for vLLM" not in said
    ours, _ = rows_and_findings(tokenizer, rows)
    assert [n for n in range(len(rows)) if ours[n] != theirs[n]] == []


def test_a_template_that_takes_parts_gets_none_for_no_content():
    tokenizer, by_vllm = converter_for(byte_model("model", TEMPLATE_OF_PARTS))
    asked = entry(messages=[{"role": "assistant", "content": each} for each in (None, "")])
    rows = [asked, as_text("[assistant||][assistant||()][assistant")]
    (row, expected), _ = rows_and_findings(tokenizer, rows, **by_vllm)
    assert row == expected


def test_anthropics_options_reach_the_template(converted):
    asked = entry(system=RULES, messages=MESSAGES[1:2], thinking={"type": "disabled"})
    expected = f"[system||{RULES}][user||{ASKED}][assistantFalsenone"
    (row, expected), _ = converted(asked, as_text(expected))
    assert row == expected


def test_what_vllm_does_not_take_is_left_out_and_counted(converted):
    hosted = [*ANTHROPIC["tools"], {"type": "web_search_20250305", "name": "web_search"}]
    sealed = [ITEMS[0], ITEMS[1] | {"encrypted_content": "abc"}, *ITEMS[2:]]
    (*rows, expected), said = converted(
        entry(**ANTHROPIC | {"tools": hosted}),
        entry(**RESPONSES | {"input": sealed}),
        entry(messages=[{"role": "tool", "content": "x", "tool_call_id": 1, "name": 2}]),
        as_text(PROMPT),
    )
    assert rows[:2] == [expected] * 2
    for remark in ("have tools that only", "have encrypted reasoning", "are not valid for vLLM"):
        assert f"1 of the requests {remark}" in said


def test_a_response_goes_on_from_the_one_that_it_names(converted, monkeypatch):
    def turn(name, **request):
        return entry(input=ASKED, **request) | {"response": {"id": name, "output": OUTPUT}}

    first, second = turn("r1", instructions=RULES), turn("r2", previous_response_id="r1")
    exchange = f"[user||{ASKED}][assistant||{REPLY}]"
    expected = as_text(f"{exchange * 2}[user||{ASKED}][assistant")
    (*_, row, expected), _ = converted(
        first, second, turn("r3", previous_response_id="r2"), expected
    )
    assert row == expected

    monkeypatch.setattr(renderer, "REMEMBERED_TOKENS", 100)
    with pytest.raises(WakmanError, match="line 2: its previous_response_id names no recent"):
        converted(turn("r4"), second)


def test_no_address_in_a_log_is_fetched(converted):
    with socket.create_server(("127.0.0.1", 0)) as server:
        url = f"http://127.0.0.1:{server.getsockname()[1]}/a.png"
        image = {"type": "image", "source": {"type": "url", "url": url}}
        result = {"type": "tool_result", "tool_use_id": "c1", "content": [image]}
        chat = [{"type": "image_url", "image_url": {"url": url}}]
        chat += [
            {"type": kind, "uuid": "1", "image_url": url} for kind in ("text", "tool_reference")
        ]
        item = [{"type": "input_image", "image_url": url}]
        _, said = converted(
            entry(messages=[{"role": "user", "content": chat[:2]}]),
            entry(messages=[{"role": "user", "content": [chat[2] | {"name": "f"}]}]),
            entry(system=RULES, messages=[{"role": "user", "content": [result, image]}]),
            entry(input=[{"role": "user", "content": item}, ITEMS[3] | {"output": item}]),
        )
        assert (
            said
            == "3 of the requests have images or other media, each of which counts as a few tokens"
        )
        server.setblocking(False)
        with pytest.raises(BlockingIOError):
            server.accept()


def test_a_refusal_names_the_field_and_nothing_quotes_the_log(caplog):
    tokenizer, by_vllm = converter_for(byte_model("model", "{{ raise_exception(messages) }}"))
    with pytest.raises(WakmanError, match=r"vLLM refuses this request \(for its thinking\)"):
        rows_and_findings(tokenizer, [entry(**ANTHROPIC | {"thinking": MARKER})], **by_vllm)
    logger = logging.getLogger("vllm")
    logger.addHandler(caplog.handler)
    with caplog.at_level(logging.DEBUG, "vllm"), pytest.raises(WakmanError) as caught:
        rows_and_findings(tokenizer, [FOR_VLLM["anthropic"]], **by_vllm)
    logger.removeHandler(caplog.handler)
    assert MARKER not in caplog.text + str(caught.value)


@pytest.mark.parametrize("config", [None, {"max_position_embeddings": 64}])
def test_the_verb_asks_vllm_whatever_the_config_even_within_an_event_loop(config, capsys):
    path = byte_model("model") / "config.json"
    if config:
        path.write_text(json.dumps(json.loads(path.read_text()) | config))
    else:  # Such a config loads only if the model's code may run.
        path.write_text(json.dumps({"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}))
        Path("model/own.py").write_text("import os; os.mkdir('ran')")
    save(Path("log"), lines(FOR_VLLM.values()))

    async def in_a_notebook():
        return api.convert("log", model="model", out="trace")

    assert set(read_trace(asyncio.run(in_a_notebook())).prompt_tokens) == {LENGTH}
    assert ("cannot load the model's config" in capsys.readouterr().err) == (not config)
    assert not Path("ran").exists()


def test_no_damage_gives_a_traceback_or_is_quoted(both):
    samples, rng = [CHATS["chat"], *FOR_VLLM.values()], np.random.default_rng(0)
    assert 30 < refusals_of_damaged(both[0], samples, rng, 200, **both[1]) < 170
