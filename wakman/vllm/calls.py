"""Follows an API server's calls: reads their headers, and labels the requests that they make."""

import asyncio
import math
import time
from collections.abc import AsyncGenerator, Awaitable, Iterable
from contextlib import aclosing, suppress
from contextvars import ContextVar
from typing import Any

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Receive, Scope, Send

from wakman.admission_config import ANY_TOKENS
from wakman.control.log import logger
from wakman.control.settings import API_KEY, HEADER, Settings
from wakman.vllm.call import TICK_SECONDS, Call
from wakman.vllm.internals import is_background
from wakman.vllm.labels import Labels, digest_of, refusal_in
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
        self._open: set[Call] = set()
        wrap = Patches().wrap
        self._stock_generate = wrap(client, "generate", self._generate)
        self._stock_add = wrap(client.engine_core, "add_request_async", self._add_request)
        self._ticker = asyncio.create_task(self._tick())

    async def serve(self, app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
        headers, settings = scope["headers"], self._settings
        deadline = time.monotonic() + timeout_in(headers, settings.deadline)
        call = Call(send, deadline, tenant_in(headers, settings.tenant), self._poller.is_admitting)
        token = _CALL.set(call)
        self._open.add(call)
        try:
            await app(scope, receive, call.send)
        finally:
            self._open.remove(call)
            _CALL.reset(token)

    def mend_load(self, state: Any) -> None:
        """Set the count of `/load`, which drifts when vLLM refuses a stream or a client leaves."""
        if getattr(state, "enable_server_load_tracking", False):
            state.server_load_metrics = len(self._open)

    async def _tick(self) -> None:
        while True:
            await asyncio.sleep(TICK_SECONDS)
            for call in self._open:
                reason = self._poller.hold_of(call.requests)
                if self._logs and reason and reason != call.reason:
                    logger.info("wakman holds request %s: %s.", call.requests[0], reason)
                call.tick(reason, self._poller.is_admitting)

    def _generate(self, *arguments: Any, **keywords: Any) -> Any:
        outputs, call = self._stock_generate(*arguments, **keywords), _CALL.get()
        # No other stream is ever refused, so each is spared a further step for every token.
        return _watched(outputs, call) if call and call.is_surplus else outputs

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
    if call.deadline == math.inf or sampling_params.output_kind.name != "FINAL_ONLY":
        return Labels(tenant=call.tenant, is_surplus=call.is_surplus)
    timeout = max(call.deadline - time.monotonic(), 0.0)
    max_tokens = min(sampling_params.max_tokens or ANY_TOKENS, ANY_TOKENS)
    return Labels(timeout, max_tokens, call.tenant, call.is_surplus)


async def _watched(outputs: AsyncGenerator[Any, None], call: Call) -> AsyncGenerator[Any, None]:
    try:
        async with aclosing(outputs):
            async for output in outputs:
                call.has_output = True
                yield output
    except Exception as error:
        call.refused = refusal_in(str(error))
        raise
