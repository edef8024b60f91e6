"""Gives a refused stream of `/v1/responses` its error event.

vLLM's other streams send one. This one fails while it writes its own, and drops the connection.
"""

import json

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
        if not (events and (refusal := _refusal_behind(error))):
            raise
        # OpenAI's client raises only on an event that has an `error`.
        cause = {"code": "server_is_overloaded", "message": str(refusal), "param": None}
        event = json.dumps({"type": "error", "sequence_number": events, **cause, "error": cause})
        body = f"event: error\ndata: {event}\n\n".encode()
        await send({"type": "http.response.body", "body": body})


def _refusal_behind(error: BaseException | None) -> BaseException | None:
    from vllm.exceptions import RetryableRequestError

    while error and not isinstance(error, RetryableRequestError):
        error = error.__context__
    return error
