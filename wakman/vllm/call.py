"""One HTTP call while its request may be held: keeps a stream alive, and turns a refusal to 429."""

import asyncio
import json
from collections.abc import Awaitable, Callable, Iterable
from contextlib import suppress

from starlette.types import Message, Send

from wakman.admission_config import KEEP_ALIVE_SECONDS
from wakman.control.log import logger

HOLD_HEADER = b"x-wakman-hold"

_TICK_SECONDS = KEEP_ALIVE_SECONDS / 2  # A stream that spoke just after one tick waits for two.
_KEPT_TICKS = 3  # A refusal can take three steps of the engine, and a step over a second.
_START, _BODY = "http.response.start", "http.response.body"


class Call:
    """Stands between vLLM's handler and the client.

    Args:
        send: The way to the client.
        deadline: When the client hangs up unless it streams, by the event loop's clock.
        tenant: The label for its tenant.
        hold_of: Gives the reason for which one of some requests is held. That is "" if none is,
            and None while admission is off.
        logs: Whether to log that reason.
    """

    def __init__(
        self,
        send: Send,
        deadline: float,
        tenant: str,
        hold_of: Callable[[Iterable[str]], str | None],
        logs: bool,
    ) -> None:
        self._send, self._hold_of, self._logs = send, hold_of, logs
        self._deadline, self.tenant = deadline, tenant
        self.requests: list[str] = []
        """The ids of its requests in the engines."""
        self.is_surplus = False
        self._kept: list[Message] | None = None
        """What is kept back from a stream that may yet be refused, since a 200 cannot be undone."""
        self._refusal: tuple[str, int] | None = None
        self._reason, self._has_output, self._ticks = "", False, 0
        self._is_open = self._is_stream = self._has_spoken = self._is_over = False
        self._was_admitting = hold_of(()) is not None
        self._loop = asyncio.get_running_loop()
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        self._beat: asyncio.Task[None] | None = None

    def seconds_left(self) -> float:
        return max(self._deadline - self._loop.time(), 0.0)

    def note_surplus(self) -> None:
        """The queue is at its limit. That counts only while the client can still be given 429."""
        if not (self._is_open or self.is_surplus):
            self.is_surplus, self._kept = True, []

    def note_output(self) -> None:
        self._has_output = True

    def note_refusal(self, message: str, retry_after: int) -> None:
        self._refusal = message, retry_after

    def send(self, message: Message) -> Awaitable[None]:
        self._has_spoken = True
        return self._send(message) if self._is_open else self._begin(message)

    def close(self) -> None:
        self._is_over = True
        self._timer.cancel()

    async def _begin(self, message: Message) -> None:
        if self._is_over:
            return
        if self._kept is None:
            await self._open([message])
        else:
            self._kept.append(message)
            is_last = message["type"] == _BODY and not message.get("more_body")
            if self._has_output or self._refusal or is_last:
                await self._open(self._kept)

    async def _open(self, messages: list[Message]) -> None:
        """Send the head of the response, and any of its body that was kept back."""
        (start, *bodies), self._kept = messages, None
        headers = [*start.get("headers", ())]
        is_stream = any(value.startswith(b"text/event-stream") for _, value in headers)
        headers += [(HOLD_HEADER, self._reason.encode())] * bool(self._reason)
        if self._refusal:
            self.close()
            start, *bodies = _too_many_requests(headers, *self._refusal)
        else:
            # Without this header, nginx would keep the comments until its buffer is full.
            headers += [(b"x-accel-buffering", b"no")] * (is_stream and self._was_admitting)
            start, self._is_open, self._is_stream = {**start, "headers": headers}, True, is_stream
        for message in start, *bodies:
            await self._send(message)

    def _tick(self) -> None:
        self._timer = self._loop.call_later(_TICK_SECONDS, self._tick)
        reason = self._hold_of(self.requests)
        self._was_admitting |= reason is not None
        if reason and reason != self._reason:
            self._reason = reason
            if self._logs:
                logger.info("wakman holds request %s: %s.", self.requests[0], reason)
        is_silent, self._has_spoken = not self._has_spoken, False
        self._ticks += 1
        is_due = self._is_stream and self._was_admitting and (is_silent or bool(reason))
        is_due |= bool(self._kept) and self._ticks >= _KEPT_TICKS
        if is_due and (self._beat is None or self._beat.done()):
            self._beat = self._loop.create_task(self._keep_alive(reason))

    async def _keep_alive(self, reason: str | None) -> None:
        comment = f": held: {reason}\n\n" if reason else ": keep-alive\n\n"
        with suppress(OSError, RuntimeError):  # The client may have gone, or the stream ended.
            if self._kept:
                await self._open(self._kept)
            if self._is_stream and not self._is_over:
                await self._send({"type": _BODY, "body": comment.encode(), "more_body": True})


def _too_many_requests(
    headers: list[tuple[bytes, bytes]], message: str, retry_after: int
) -> list[Message]:
    """Return a response whose body suits the clients of both OpenAI's API and Anthropic's."""
    error = {"type": "rate_limit_error", "message": message, "param": None, "code": 429}
    body = json.dumps({"type": "error", "error": error}).encode()
    ours = {b"content-type": b"application/json", b"content-length": b"%d" % len(body)}
    ours[b"retry-after"] = b"%d" % retry_after
    headers = [*(pair for pair in headers if pair[0] not in ours), *ours.items()]
    return [{"type": _START, "status": 429, "headers": headers}, {"type": _BODY, "body": body}]
