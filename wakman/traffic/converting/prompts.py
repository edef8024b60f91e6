"""Cuts a request down to the text that makes its prompt.

A renderer sees nothing else, so it has no address to fetch and no template of the log's to run.
"""

from typing import Any

from wakman.errors import WakmanError
from wakman.traffic.converting.calls import Api
from wakman.traffic.converting.values import (
    Object,
    all_objects,
    digest_of,
    lowered,
    objects,
    present,
    unpacked,
)

_FIELDS = {
    Api.CHAT: ("tools", "documents", "reasoning_effort", "add_special_tokens"),
    Api.ANTHROPIC: ("tools", "system", "thinking", "output_config"),
    Api.RESPONSES: ("tools", "instructions", "reasoning", "previous_response_id"),
}
PARAMETERS = {*(key for keys in _FIELDS.values() for key in keys), "chat_template_kwargs"}
_SYSTEM_KEYS = ("system", "system_prompt", "system_instruction", "instruction", "instructions")
PARAMETERS |= {"add_generation_prompt", "continue_final_message", "cache_salt", *_SYSTEM_KEYS}
"""The fields of a request, beside its messages, that change its blocks."""

_PACKED_FIELDS = ("tools", "documents", "thinking", "output_config", "reasoning")
# A log may set a template's variables, but not the template or how it is applied.
_RESERVED_VARIABLES = {
    *("chat_template", "conversation", "conversations", "messages", "self", "tokenize"),
    *("tokenizer_kwargs", "padding", "truncation", "max_length", "return_dict", "return_tensors"),
    "return_assistant_tokens_mask",
}
_PARTS_WITHOUT_MEDIA = {
    Api.CHAT: ("tool_reference",),
    Api.ANTHROPIC: (
        *("tool_use", "tool_result", "tool_reference", "tool_addition", "tool_removal"),
        *("thinking", "redacted_thinking"),
    ),
    Api.RESPONSES: ("output_text", "reasoning_text"),
}
_MEDIA = "have images or other media, each of which counts as a few tokens"
_ENCRYPTED = "have encrypted reasoning, which is left out"
_HOSTED = "have tools that only Anthropic defines, which are left out"


def remarks_on_unread(api: Api, request: Object) -> set[str]:
    """Name each field that looks like a system prompt, and that this API does not have."""
    unread = (key for key in _SYSTEM_KEYS if request.get(key) and key not in _FIELDS.get(api, ()))
    return {f"have a field {key}, which is left out of the prompt as vLLM would" for key in unread}


def prompt_of(api: Api, request: Object, remarks: set[str]) -> Object:
    """Return the request's prompt, and add to `remarks` whatever it could not keep."""
    prompt = {key: request[key] for key in _FIELDS[api] if request.get(key)}
    prompt |= {key: unpacked(prompt[key]) for key in _PACKED_FIELDS if key in prompt}
    if isinstance(given := unpacked(request.get("chat_template_kwargs")), dict):
        names = (name for name in given if name not in _RESERVED_VARIABLES)
        prompt["chat_template_kwargs"] = present(given, *names)
    if api is Api.RESPONSES:
        items = request["input"]
        if not isinstance(items, str):
            items = [_item(item, remarks) for item in all_objects("input", items)]
        return prompt | {"input": items}
    messages = all_objects("messages", request["messages"])
    prompt["messages"] = [_message(api, lowered(message), remarks) for message in messages]
    tools = all_objects("tools", prompt.get("tools", []))
    if api is Api.CHAT:
        goes_on = prompt["continue_final_message"] = bool(request.get("continue_final_message"))
        prompt["add_generation_prompt"] = request.get("add_generation_prompt", not goes_on)
    elif (own := [tool for tool in tools if tool.get("type") in (None, "custom")]) != tools:
        prompt["tools"] = own
        remarks.add(_HOSTED)
    return prompt


def _message(api: Api, message: Object, remarks: set[str]) -> Object:
    content: Any = message.get("content") or ""
    if not isinstance(message.get("role"), str) or not isinstance(content, str | list):
        raise WakmanError("a message needs a role, and content that is text or a list of parts")
    if api is Api.CHAT and message.get("content") is None:
        content = None  # A template that takes parts gets none for this, and one for empty text.
    for call in objects(message.get("tool_calls")):
        unpacked(lowered(call.get("function")).get("arguments"))  # vLLM parses them with no limit.
    return message | {"content": _content(api, content, remarks)}


def _item(item: Object, remarks: set[str]) -> Object:
    unpacked(item.get("arguments"))
    if item.get("encrypted_content"):
        remarks.add(_ENCRYPTED)
    return {
        key: _content(Api.RESPONSES, value, remarks) if key in ("content", "output") else value
        for key, value in item.items()
        if key != "encrypted_content"
    }


def _content(api: Api, content: Any, remarks: set[str]) -> Any:
    parts = [content] if isinstance(content, dict) else content
    return [_part(api, part, remarks) for part in parts] if isinstance(parts, list) else content


def _part(api: Api, part: Any, remarks: set[str]) -> Object:
    text = part
    if isinstance(part, dict):
        if (kind := part.get("type")) in _PARTS_WITHOUT_MEDIA[api]:
            # With a uuid, vLLM takes a part of any type for media.
            kept = {key: value for key, value in part.items() if key != "uuid"}
            if "content" in kept:
                kept["content"] = _content(api, kept["content"], remarks)
            return kept
        text = part.get(kind if kind in ("thinking", "refusal") else "text")
    if not isinstance(text, str):
        remarks.add(_MEDIA)
        text = f"<{digest_of(part).hex()}>"
    return {"type": "input_text" if api is Api.RESPONSES else "text", "text": text}
