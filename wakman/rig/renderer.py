"""Has vLLM's own front end turn logged requests into tokens, with no engine, weights or GPU."""

import asyncio
import json
import logging
import shutil
import warnings
import weakref
from collections import OrderedDict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from tempfile import mkdtemp
from typing import Any, NamedTuple

from wakman.errors import SetupError, WakmanError, one_line
from wakman.rig.in_process import WEIGHTLESS_MODEL, prepare_environment
from wakman.traffic.converting.calls import Api, Call
from wakman.traffic.converting.prompts import PARAMETERS, prompt_of
from wakman.traffic.converting.values import Object, objects
from wakman.traffic.reading import limits
from wakman.vllm.contract import require
from wakman.vllm.internals import RENDERER, merges_inline_system, online_renderer

REMEMBERED_TOKENS = 50_000_000
"""The most prompt tokens of earlier responses that are kept for `previous_response_id`."""


class _Stored(NamedTuple):
    messages: list[Any]
    output: list[Object]
    tokens: int


class VllmRenderer:
    """A renderer that imports vLLM at its first request, so a log of plain text never does."""

    def __init__(self, model: str, findings: list[str]) -> None:
        self._model, self._findings = model, findings
        # A notebook's own thread already runs an event loop, and cannot run a second.
        self._thread = ThreadPoolExecutor(1)
        self._responses: OrderedDict[str, _Stored] = OrderedDict()
        self._stored_tokens = 0

    def tokens(self, call: Call, prompt: Object) -> list[int]:
        # vLLM edits what it is given, and a tokenizer refuses half a surrogate pair.
        body = json.loads(json.dumps(prompt, ensure_ascii=False).encode(errors="replace"))
        with _quietly():
            front = self._front
            try:
                if call.api is Api.RESPONSES:
                    job = self._response(front, body, call)
                else:
                    job = self._chat(front, body, call.api)
                return self._thread.submit(asyncio.run, job).result()
            except WakmanError:
                raise
            except Exception as error:  # vLLM, pydantic and Jinja each raise kinds of their own.
                raise WakmanError(f"vLLM refuses this request ({_cause(error)})") from None

    async def _chat(self, front: "_Front", body: Object, api: Api) -> list[int]:
        from vllm.entrypoints.anthropic.protocol import AnthropicMessagesRequest
        from vllm.entrypoints.anthropic.serving import AnthropicServingMessages
        from vllm.entrypoints.openai.chat_completion.protocol import ChatCompletionRequest

        if api is Api.CHAT:
            request = ChatCompletionRequest(**body)
        else:
            given = AnthropicMessagesRequest(
                **body, model=self._model, max_tokens=limits.MAX_TOKENS
            )
            request = AnthropicServingMessages.to_chat_completion_request(
                given,
                merge_inline_system=front.merges_system,
                disabled_thinking_effort=await front.efforts.resolve_for(given),
            )
            request.max_tokens = request.max_completion_tokens = (
                None  # Any thinking budget fits now.
            )
        _, (rendered,) = await front.online.render_chat(request)
        return rendered["prompt_token_ids"]

    async def _response(self, front: "_Front", body: Object, call: Call) -> list[int]:
        from vllm.entrypoints.openai.responses.protocol import ResponsesRequest

        history = {}
        if name := body.pop("previous_response_id", None):
            if not (before := self._responses.get(str(name))):
                raise WakmanError("its previous_response_id names no recent response of this log")
            output = prompt_of(Api.RESPONSES, {"input": before.output}, set())
            history["previous_messages"] = before.messages
            history["previous_response_outputs"] = ResponsesRequest(**output).input
        result = await front.online.render_responses(ResponsesRequest(**body), **history)
        tokens = result.engine_input["prompt_token_ids"]
        if (name := call.response.get("id")) and call.request.get("store") is not False:
            items = objects(call.response.get("output"))
            self._store(str(name), _Stored(result.messages, items, len(tokens)))
        return tokens

    def _store(self, name: str, response: _Stored) -> None:
        if name not in self._responses:
            self._responses[name] = response
            self._stored_tokens += response.tokens
        while self._stored_tokens > REMEMBERED_TOKENS:
            self._stored_tokens -= self._responses.popitem(last=False)[1].tokens

    @cached_property
    def _front(self) -> "_Front":
        try:
            prepare_environment(weightless=True)
            require(RENDERER)
            return _Front(self._model, self._findings)
        except Exception as error:
            raise SetupError(
                f"vLLM cannot render for {self._model}: {one_line(error)}. "
                "For the chat template alone, set renderer=transformers"
            ) from None


class _Front:
    """The parts of `vllm serve` that come before its engine."""

    def __init__(self, model: str, findings: list[str]) -> None:
        from vllm.config import VllmConfig
        from vllm.entrypoints.anthropic import serving
        from vllm.renderers import renderer_from_config

        # vLLM caches all that it loads by its path, and a folder may have changed since.
        if (folder := Path(model).resolve()).is_dir():
            model = str(link := Path(mkdtemp(), folder.name))
            weakref.finalize(self, shutil.rmtree, link.parent)
            link.symlink_to(folder)
        config = _model_config(model, findings)
        config.quantization = None  # The machine need not be able to run the weights.
        renderer = renderer_from_config(VllmConfig(model_config=config))
        config.max_model_len = limits.MAX_TOKENS  # The server may have had a longer context.
        self.online = online_renderer(config, renderer)
        if self.online.use_harmony:
            # Harmony downloads its vocabulary from a host that the user has not named.
            self.online.use_harmony, self.online.parser = False, None
            findings.append("Warning: the chat template stands in for vLLM's Harmony format")
        self.merges_system = merges_inline_system(self.online)
        self.efforts = serving.DisabledThinkingEffortResolver(self.online)


def _model_config(model: str, findings: list[str]) -> Any:
    from vllm.config import ModelConfig

    try:
        return ModelConfig(model, trust_remote_code=False, language_model_only=True)
    except Exception as error:  # A folder may hold a tokenizer alone, or a config may need code.
        cause = one_line(error)
        findings.append(f"vLLM cannot load the model's config, so it goes by its template: {cause}")
        return ModelConfig(str(WEIGHTLESS_MODEL), tokenizer=model, trust_remote_code=False)


@contextmanager
def _quietly() -> Iterator[None]:
    """Silence the logs and warnings of vLLM and pydantic, which quote prompts."""
    before = logging.root.manager.disable
    logging.disable()
    try:
        with warnings.catch_warnings(action="ignore"):
            yield
    finally:
        logging.disable(before)


def _cause(error: Any) -> str:
    """Name the field at fault, or else the kind of error, whose own words may quote the prompt."""
    places = error.errors()[0]["loc"] if hasattr(error, "errors") else ()
    field = places[0] if places else getattr(error, "parameter", None)
    is_ours = field in (*PARAMETERS, "messages", "input")
    return f"for its {field}" if is_ours else type(error).__name__
