"""Renders chat completions by a model's chat template, as vLLM does, but with no vLLM.

transformers applies the template. Before that, vLLM reshapes messages and tools in ways that change
the tokens. This module repeats that step, and a test holds it to vLLM's.
"""

import os
from functools import cached_property
from typing import Any

from wakman.errors import SetupError, WakmanError, one_line, require_extra
from wakman.traffic.converting.values import Object, objects, present, unpacked

_BILLING_HEADER = "x-anthropic-billing-header"


def load_tokenizer(model: str) -> Any:
    """Load a tokenizer from a folder or the Hugging Face hub. No code of the model's runs."""
    require_extra("transformers", "convert", "wakman convert")
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    from transformers import AutoTokenizer

    try:
        return AutoTokenizer.from_pretrained(model, trust_remote_code=False)
    except Exception as error:  # Each library below it has errors of its own.
        cause = one_line(error)
        raise WakmanError(f"cannot load the tokenizer of {model}: {cause}") from None


class TemplateRenderer:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer

    def encode(self, text: str, special: bool) -> list[int]:
        text = text.encode(errors="replace").decode()  # A tokenizer refuses half a surrogate pair.
        return self._tokenizer.encode(text, add_special_tokens=special)

    def tokens(self, prompt: Object) -> list[int]:
        if not self._tokenizer.chat_template:
            raise SetupError("the model has no chat template; name its instruction-tuned version")
        variables = _variables(prompt)
        conversation = [_normalised(message, self._takes_parts) for message in prompt["messages"]]
        try:  # transformers renders in Jinja's sandbox.
            template = self._tokenizer.get_chat_template(tools=variables.get("tools"))
            if not any(f"{quote}developer{quote}" in template for quote in "'\""):
                conversation = _without_developer(conversation)
            text = self._tokenizer.apply_chat_template(conversation, tokenize=False, **variables)
        except Exception as error:
            cause = type(error).__name__
            raise WakmanError(f"the chat template refuses these messages ({cause})") from None
        return self.encode(text, special=bool(prompt.get("add_special_tokens")))

    @cached_property
    def _takes_parts(self) -> bool:
        """Whether the template takes a list of parts. Others fail on it, drop it or print it."""
        parts = [{"type": "text", "text": "<probe>", "<unread>": ""}]
        try:
            probe = [{"role": "user", "content": parts}]
            text = self._tokenizer.apply_chat_template(probe, tokenize=False)
        except Exception:
            return False
        return "<probe>" in text and "<unread>" not in text


def _variables(prompt: Object) -> Object:
    variables: Object = {}
    if tools := objects(prompt.get("tools")):
        variables["tools"] = list(map(_tool, tools))
    if effort := prompt.get("reasoning_effort"):
        variables["enable_thinking"] = effort != "none"
    own = ("documents", "reasoning_effort", "add_generation_prompt", "continue_final_message")
    return variables | prompt.get("chat_template_kwargs", {}) | present(prompt, *own)


def _tool(tool: Object) -> Object:
    """Give a tool's fields vLLM's order and defaults, since templates print it as JSON."""
    given = tool.get("function")
    if tool.get("type", "function") != "function" or not isinstance(given, dict):
        return tool
    function = {key: given.get(key) for key in ("name", "description", "parameters")}
    outer = present(tool, "defer_loading")
    function |= present(outer | given, "strict", "defer_loading")
    return {"type": "function", "function": function, **outer}


def _normalised(message: Object, takes_parts: bool) -> Object:
    role, content = message["role"], message["content"]
    if role == "assistant" and not content and isinstance(message.get("refusal"), str):
        content = message["refusal"]
    parts = [{"type": "text", "text": content}] if isinstance(content, str) else content or []
    if role == "system":
        parts = [rest for part in parts if (rest := _without_billing(part))]
    is_text = all(part["type"] == "text" for part in parts)
    made: Object = {"role": role, "content": parts}
    if not takes_parts:
        made["content"] = "\n".join(filter(None, map(_text_of, parts)))
    elif role == "tool" and is_text:
        made["content"] = "\n".join(map(_text_of, parts))
    if role == "assistant":
        if calls := objects(message.get("tool_calls")):
            made["tool_calls"] = list(map(_tool_call, calls))
        for key in ("reasoning_content", "reasoning"):
            if message.get(key) is not None:
                made |= dict.fromkeys(("reasoning", "reasoning_content"), message[key])
    kept = {"tool": ("tool_call_id",), "developer": ("tools",)}.get(role, ())
    return made | present(message, *kept, "name")


def _text_of(part: Object) -> str:
    return str(part.get("text" if part["type"] == "text" else "name", ""))


def _without_billing(part: Object) -> Object | None:
    """Drop Claude Code's billing header, which differs in each request and so ends all sharing."""
    if not (text := _text_of(part)).startswith(_BILLING_HEADER):
        return part
    rest = text.partition("\n")[2]
    return part | {"text": rest} if rest else None


def _tool_call(call: Object) -> Object:
    if not isinstance(function := call.get("function"), dict):
        return call
    arguments = unpacked(function.get("arguments"))
    parsed = {"arguments": arguments if isinstance(arguments, dict) else {}}
    function = parsed | {"name": function.get("name")}
    return {"id": call.get("id"), "function": function, "type": "function"}


def _without_developer(conversation: list[Object]) -> list[Object]:
    """Give a developer's messages to the system, whose messages then become one, at the top."""
    if all(message["role"] != "developer" for message in conversation):
        return conversation
    system = [each for each in conversation if each["role"] in ("system", "developer")]
    others = [each for each in conversation if each["role"] not in ("system", "developer")]
    if system == conversation[:1]:
        return [system[0] | {"role": "system"}, *others]
    contents = (each["content"] for each in system)
    texts = (c if isinstance(c, str) else "\n".join(map(_text_of, c)) for c in contents)
    return [{"role": "system", "content": "\n\n".join(filter(None, texts))}, *others]
