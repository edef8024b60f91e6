"""Mends what vLLM does with a refused request, in a stream of `/v1/responses` and in its log.

vLLM's other streams end with an error event. That one drops the connection.
"""

import json
import logging
from typing import Any

from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakman.vllm.labels import refusal_in


async def with_error_event(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a call to `/v1/responses`, and end its stream in order if it is refused."""
    events = 0

    async def count(message: Message) -> None:
        nonlocal events
        events += message.get("body", b"").startswith(b"event:")
        await send(message)

    try:
        await app(scope, receive, count)
    except Exception as error:
        if not (events and (cause := _unsent_error(error.__cause__))):
            raise
        # OpenAI's client raises only on an event that has an `error`.
        fields = {"code": str(cause.get("code")), "message": cause.get("message"), "param": None}
        event = json.dumps({"type": "error", "sequence_number": events, **fields, "error": cause})
        body = f"event: error\ndata: {event}\n\n".encode()
        await send({"type": "http.response.body", "body": body})


def _unsent_error(failure: BaseException | None) -> dict[str, Any] | None:
    """Return the error that vLLM meant to send, if `failure` is a refusal or the check of one."""
    if status := getattr(failure, "http_status", None):  # A full queue has this.
        return {"code": int(status), "message": str(failure)}
    given = failure.errors()[0]["input"] if isinstance(failure, ValidationError) else None
    return given.get("error") if isinstance(given, dict) else None


def keep_refusals_out_of_the_log() -> None:
    """Some of vLLM's handlers would log a traceback for each of ours, as if it were a fault."""
    for handler in logging.getLogger("vllm").handlers:
        handler.addFilter(
            lambda record: not (record.exc_info and refusal_in(str(record.exc_info[1])))
        )
