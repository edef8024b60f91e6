"""Gives a refused stream of `/v1/responses` its error event.

vLLM's other streams send one. This one fails while it writes its own, and drops the connection.
It also stays in the count of `/load` for good.
"""

import json
from typing import Any

from pydantic import ValidationError
from starlette.types import ASGIApp, Message, Receive, Scope, Send


async def with_error_event(app: ASGIApp, scope: Scope, receive: Receive, send: Send) -> None:
    """Run a call to `/v1/responses`, and end its stream in order if the engine refuses it."""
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
        state = scope["app"].state
        if getattr(state, "enable_server_load_tracking", False):
            state.server_load_metrics -= 1
        # OpenAI's client raises only on an event that has an `error`.
        fields = {"code": str(cause.get("code")), "message": cause.get("message"), "param": None}
        event = json.dumps({"type": "error", "sequence_number": events, **fields, "error": cause})
        body = f"event: error\ndata: {event}\n\n".encode()
        await send({"type": "http.response.body", "body": body})


def _unsent_error(failure: BaseException | None) -> dict[str, Any] | None:
    """Return the error that vLLM meant to send, if `failure` is that of checking its event."""
    given = failure.errors()[0]["input"] if isinstance(failure, ValidationError) else None
    return given.get("error") if isinstance(given, dict) else None
