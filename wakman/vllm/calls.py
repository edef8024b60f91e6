"""Follows an API server's calls: reads their headers, and labels the requests that they make."""

import asyncio
import math
from collections.abc import AsyncGenerator, Awaitable, Iterable
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from wakman.control.settings import API_KEY, HEADER, Settings
from wakman.vllm.call import Call
from wakman.vllm.internals import is_background
from wakman.vllm.labels import Labels, digest_of, retry_after_in
from wakman.vllm.patches import Patches
from wakman.vllm.polling import StatusPoller

_TIMEOUTS = {
    b"x-stainless-read-timeout": 1.0,  # The clients of OpenAI and of Anthropic send this.
    b"x-stainless-timeout": 1.0,
    b"x-envoy-expected-rq-timeout-ms": 1e-3,
}
_LONGEST_NAME = 256
_CALL: ContextVar[Call | None] = ContextVar("wakman_call", default=None)


def timeout_in(headers: Iterable[tuple[bytes, bytes]], default: float | None) -> float:
    """Return the least of the timeouts that these headers give, and the operator's."""
    least = default or math.inf
    for name, text in headers:
        if name in _TIMEOUTS:
            with suppress(ValueError):
                if (seconds := float(text) * _TIMEOUTS[name]) > 0:  # To Envoy, 0 means none.
                    least = min(least, seconds)
    return least


def tenant_in(headers: list[tuple[bytes, bytes]], source: str) -> str:
    """Return the label of a call's tenant, if the setting `tenant` has a header name it."""
    kind, _, header = source.partition(":")
    if kind not in (HEADER, API_KEY):
        return ""
    given = Headers(raw=headers)  # Of a repeated header it gives the first, which vLLM checks.
    if kind == HEADER:
        return given.get(header, "")[:_LONGEST_NAME]
    key = given.get("authorization", "").partition(" ")[2].strip() or given.get("x-api-key")
    return digest_of(key) if key else ""


def note_surplus() -> None:
    """The current call, if there is one, has found the queue at its limit."""
    if call := _CALL.get():
        call.note_surplus()


class Calls:
    """Wraps an `AsyncLLM`, whose methods run in the context of the call that they serve."""

    def __init__(self, client: Any, settings: Settings, poller: StatusPoller) -> None:
        self._settings, self._poller, self._logs = settings, poller, client.log_requests
        self._open = 0
        wrap = Patches().wrap
        self._stock_generate = wrap(client, "generate", self._generate)
        self._stock_add = wrap(client.engine_core, "add_request_async", self._add_request)

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        headers, now = scope["headers"], asyncio.get_running_loop().time()
        deadline = now + timeout_in(headers, self._settings.deadline)
        tenant = tenant_in(headers, self._settings.tenant)
        call = Call(send, deadline, tenant, self._poller.hold_of, self._logs)
        token, self._open = _CALL.set(call), self._open + 1
        try:
            await app(scope, receive, call.send)
        finally:
            call.close()
            _CALL.reset(token)
            self._open -= 1

    def mend_load(self, state: Any) -> None:
        """Set the count of `/load`, which drifts when vLLM refuses a stream or a client leaves."""
        if getattr(state, "enable_server_load_tracking", False):
            state.server_load_metrics = self._open

    def _generate(self, prompt: Any, sampling_params: Any, *more: Any, **named: Any) -> Any:
        outputs = self._stock_generate(prompt, sampling_params, *more, **named)
        call = _CALL.get()
        # Any other stream is never refused, and is spared a further step for each token.
        if call and (call.is_surplus or _is_whole(sampling_params)):
            return _watched(outputs, call)
        return outputs

    def _add_request(self, request: Any, *more: Any, **named: Any) -> Awaitable[None]:
        if call := _CALL.get():
            call.requests.append(request.request_id)
            if ours := _labels(request.sampling_params, call).as_headers():
                request.trace_headers = {**(request.trace_headers or {}), **ours}
        return self._stock_add(request, *more, **named)


def _labels(sampling_params: Any, call: Call) -> Labels:
    """An embedding is never refused, and neither is a response that runs in the background."""
    if sampling_params is None or is_background(asyncio.current_task()):
        return Labels(tenant=call.tenant)
    labels = Labels(tenant=call.tenant, is_surplus=call.is_surplus)
    if _is_whole(sampling_params) and (timeout := call.seconds_left()) < math.inf:
        most = min(sampling_params.max_tokens or labels.max_tokens, labels.max_tokens)
        return labels._replace(timeout=timeout, max_tokens=most)
    return labels


def _is_whole(sampling_params: Any) -> bool:
    """Tell whether a reply reaches its client only once it has ended."""
    return sampling_params.output_kind.name == "FINAL_ONLY"


async def _watched(outputs: AsyncGenerator[Any, None], call: Call) -> AsyncGenerator[Any, None]:
    try:
        async with aclosing(outputs):
            async for output in outputs:
                call.note_output()
                yield output
    except Exception as error:
        if retry_after := retry_after_in(str(error)):
            call.note_refusal(str(error), retry_after)
        raise
