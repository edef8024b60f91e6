"""`/v1/wakman`, and our part of `/metrics`, as a class for vLLM's --middleware."""

import asyncio
import hmac
import json
import os
import time
from contextlib import suppress
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakman.control.log import describe, logger
from wakman.control.settings import ADMIN_TOKEN_VARIABLE
from wakman.vllm import metrics
from wakman.vllm.entry_points import ENGINE_METHOD

PATH = "/v1/wakman"  # Under /v1, so that vLLM's --api-key guards it too.
TOKEN_HEADER = "X-Wakman-Token"

_MAX_BODY_BYTES = 4096
_COUNTING_SECONDS, _SCRAPE_SECONDS, _CONTROL_SECONDS = 1.0, 2.0, 60.0
_BODIES = 'the body must be {"mode": NAME}, {"policy": NAME} or {"selector": NAME}'


class _RefusalError(Exception):
    def __init__(self, code: int, message: str) -> None:
        self.response = JSONResponse({"error": {"message": message, "code": code}}, code)


class Routes:
    """This middleware runs before vLLM checks its API key. So it does not answer for the route:
    it adds the route to the app, which lies behind that check."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._token = os.fsencode(os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip())
        self._routed = False
        self._scrape: asyncio.Future[None] | None = None
        self._scraped: list[dict[str, Any]] = []

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._token and not self._routed:
            self._routed = True
            scope["app"].router.routes.insert(0, Route(PATH, self._answer, methods=["GET", "PUT"]))
        if scope["type"] == "http" and scope["method"] == "GET":
            path = scope["path"].removeprefix(scope.get("root_path", ""))
            if path.rstrip("/") == "/metrics":
                await self._extend_metrics(scope, receive, send)
                return
        await self._app(scope, receive, send)

    async def _answer(self, request: Request) -> JSONResponse:
        try:
            given = request.headers.get(TOKEN_HEADER, "").encode("latin-1")
            if not hmac.compare_digest(given, self._token):
                raise _RefusalError(401, f"this route needs the admin token in {TOKEN_HEADER}")
            command = await _read_command(request) if request.method == "PUT" else {}
            try:
                replies = await asyncio.wait_for(_ask(request.app, command), _CONTROL_SECONDS)
            except Exception:
                raise _RefusalError(503, "the engine gave no answer; is wakman in it?") from None
            for reply in replies:
                if "error" in reply:
                    raise _RefusalError(reply["code"], reply["error"])
        except _RefusalError as refusal:
            return refusal.response
        return JSONResponse({**replies[0], "engines": replies})

    async def _extend_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        ours = await self._our_metrics(scope["app"])
        extend = False

        async def send_with_ours(message: Message) -> None:
            nonlocal extend
            if message["type"] == "http.response.start" and message["status"] == 200:
                headers = [pair for pair in message["headers"] if pair[0] != b"content-length"]
                extend, message = True, {**message, "headers": headers}
            elif extend and not message.get("more_body"):
                message = {**message, "body": message.get("body", b"") + ours}
            await send(message)

        # Plain, unpacked text is the one form that can be added to, and every scraper takes it.
        headers = [pair for pair in scope["headers"] if not pair[0].startswith(b"accept")]
        await self._app({**scope, "headers": headers}, receive, send_with_ours)

    async def _our_metrics(self, app: Any) -> bytes:
        """While an engine is in a long step, its last answer stands. Scrapes share one question."""
        try:
            if self._scrape is None or self._scrape.done():
                self._scrape = asyncio.ensure_future(self._ask_until_counted(app))
            with suppress(TimeoutError):
                await asyncio.wait_for(asyncio.shield(self._scrape), _SCRAPE_SECONDS)
            return metrics.render(
                self._scraped, app.state.vllm_config.model_config.served_model_name
            )
        except Exception as error:
            logger.debug("wakman has no metrics: %s.", describe(error))
            return b""

    async def _ask_until_counted(self, app: Any) -> None:
        """The question wakes each engine's shadows. Give them a moment to come up to its time."""
        first = self._scraped = await _ask(app, {})
        deadline = time.monotonic() + _COUNTING_SECONDS
        while time.monotonic() < deadline and any(
            "counted" in now and now["counted"]["requests"] < then["requests"]
            for then, now in zip(first, self._scraped, strict=True)
        ):
            await asyncio.sleep(_COUNTING_SECONDS / 20)
            self._scraped = await _ask(app, {})


async def _ask(app: Any, command: dict[str, Any]) -> list[dict[str, Any]]:
    """Each data-parallel engine has its own pool, and gives its own answer."""
    client = app.state.engine_client.engine_core
    calls = [
        client._call_utility_async(ENGINE_METHOD, command, engine=engine)
        for engine in client.core_engines
    ]
    return await asyncio.gather(*calls)


async def _read_command(request: Request) -> dict[str, Any]:
    body = b""
    async for chunk in request.stream():
        body += chunk
        if len(body) > _MAX_BODY_BYTES:
            raise _RefusalError(413, _BODIES)
    try:
        command = json.loads(body)
    except (ValueError, RecursionError):
        command = None
    if not isinstance(command, dict):
        raise _RefusalError(400, _BODIES)
    key = next((key for key in ("mode", "policy") if key in command), "selector")
    name, flags = command.get(key), ("warm", "reset") if key == "policy" else ()
    if not isinstance(name, str) or not name.isprintable() or set(command) - {key, *flags}:
        raise _RefusalError(400, _BODIES)
    if not all(isinstance(command.get(flag, False), bool) for flag in flags):
        raise _RefusalError(400, "warm and reset must be true or false")
    return command
