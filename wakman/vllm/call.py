"""One HTTP call while its request may be held: keeps a stream alive, and turns a refusal to 429."""

import asyncio
import json
from collections.abc import Awaitable
from contextlib import suppress

from starlette.types import Message, Send

from wakman.admission_config import KEEP_ALIVE_SECONDS
from wakman.vllm.labels import Refused, refusal_in

TICK_SECONDS = KEEP_ALIVE_SECONDS / 2  # A stream that spoke just after one tick waits for two.

_HOLD_HEADER = b"x-wakman-hold"
_KEPT_TICKS = 3  # A refusal can take three steps of the engine, and a step over a second.
_START, _BODY = "http.response.start", "http.response.body"


class Call:
    """Stands between vLLM's handler and the client.

    Args:
        send: The way to the client.
        deadline: When the client hangs up unless it streams, by `time.monotonic`.
        tenant: The label for its tenant.
        is_admitting: Whether admission is on. A stream that has seen it on is kept alive.
    """

    is_surplus = has_output = _is_open = _is_stream = _is_over = _has_spoken = False
    reason = ""
    """The last reason for which it was held."""
    _ticks = 0
    _kept: list[Message] | None = None
    """What is kept back from a response that may be a refusal, since a status cannot be undone."""
    refused: Refused | None = None
    _beat: asyncio.Task[None] | None = None

    def __init__(self, send: Send, deadline: float, tenant: str, is_admitting: bool) -> None:
        self._send, self.deadline, self.tenant = send, deadline, tenant
        self._is_admitting = is_admitting
        self.requests: list[str] = []
        """The ids of its requests in the engines."""

    def note_surplus(self) -> None:
        """The queue is at its limit. That counts only while the client can still be given 429."""
        if not (self._is_open or self.is_surplus):
            self.is_surplus, self._kept = True, []

    def send(self, message: Message) -> Awaitable[None]:
        self._has_spoken = True
        if self._is_open:
            return self._send(message)
        if self._kept is None and message["status"] != 503:
            return self._send(self._head(message))
        return self._keep(message)

    def tick(self, reason: str, is_admitting: bool) -> None:
        """Send a comment if one is due. `reason` is why it is held now, if it is."""
        self.reason, self._ticks = reason or self.reason, self._ticks + 1
        self._is_admitting |= is_admitting
        is_silent, self._has_spoken = not self._has_spoken, False
        is_due = self._is_stream and self._is_admitting and (is_silent or bool(reason))
        is_due |= bool(self._kept) and self._ticks >= _KEPT_TICKS
        if is_due and (self._beat is None or self._beat.done()):  # A slow client delays no other.
            self._beat = asyncio.create_task(self._keep_alive(reason))

    def _head(self, start: Message) -> Message:
        """Return the head of the response with our headers, and take it for sent."""
        headers, self._is_open = [*start.get("headers", ())], True
        self._is_stream = dict(headers).get(b"content-type", b"").startswith(b"text/event-stream")
        if self._is_stream and self._is_admitting:  # nginx may otherwise buffer the comments.
            headers.append((b"x-accel-buffering", b"no"))
        if self.reason:
            headers.append((_HOLD_HEADER, self.reason.encode()))
        return {**start, "headers": headers}

    async def _keep(self, message: Message) -> None:
        if self._is_over:
            return
        self._kept = [*(self._kept or ()), message]
        is_last = message["type"] == _BODY and not message.get("more_body")
        if is_last and self._kept[0]["status"] == 503:
            self.refused = refusal_in(message.get("body", b"").decode("latin-1"))
        if self.has_output or self.refused or is_last:
            await self._release()

    async def _release(self) -> None:
        (start, *bodies), self._kept = self._kept or [], []
        if self.refused:
            start, *bodies = _too_many_requests(start, self.refused)
        head = self._head(start)
        self._is_open, self._is_over = not self.refused, bool(self.refused)
        for message in head, *bodies:
            await self._send(message)

    async def _keep_alive(self, reason: str) -> None:
        comment = f": held: {reason}\n\n" if reason else ": keep-alive\n\n"
        with suppress(OSError, RuntimeError):  # The client may have gone, or the stream ended.
            if self._kept:
                await self._release()
            if self._is_stream:
                await self._send({"type": _BODY, "body": comment.encode(), "more_body": True})


def _too_many_requests(start: Message, refused: Refused) -> list[Message]:
    """Return a response whose body suits the clients of both OpenAI's API and Anthropic's."""
    error = {"type": "rate_limit_error", "message": refused.message, "param": None, "code": 429}
    body = json.dumps({"type": "error", "error": error}).encode()
    ours = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
    ours[b"retry-after"] = b"%d" % refused.retry_after
    headers = [*(pair for pair in start["headers"] if pair[0] not in ours), *ours.items()]
    return [{"type": _START, "status": 429, "headers": headers}, {"type": _BODY, "body": body}]
