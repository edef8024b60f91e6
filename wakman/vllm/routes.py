"""The class for vLLM's --middleware: `/v1/wakman`, our part of `/metrics`, and held calls."""

import asyncio
import hmac
import json
import os
from contextlib import suppress
from functools import partial
from typing import Any

from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.routing import Route
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from wakman.control.log import describe, logger
from wakman.control.settings import ADMIN_TOKEN_VARIABLE, given_settings, parse_settings
from wakman.errors import WakmanError
from wakman.vllm.backlog import discount_held
from wakman.vllm.calls import Calls, note_surplus
from wakman.vllm.contract import allows, fault_in
from wakman.vllm.internals import BACKLOG, CALLS, DRAIN, ROUTES
from wakman.vllm.polling import StatusPoller
from wakman.vllm.refusals import keep_refusals_out_of_the_log, with_error_event
from wakman.vllm.shutdown import refuse_held_before_leaving

PATH = "/v1/wakman"  # Under /v1, so that vLLM's --api-key guards it too.
TOKEN_HEADER = "X-Wakman-Token"

_MAX_BODY_BYTES = 4096
_CONTROL_SECONDS = 60.0
_BODIES = (
    'the body must be {"mode": NAME}, {"policy": NAME} or {"selector": NAME}, '
    'or else have "admission": true or false, "max_hold": SECONDS or "auto", or both'
)


class _RefusalError(Exception):
    def __init__(self, code: int, message: str) -> None:
        self.response = JSONResponse({"error": {"message": message, "code": code}}, code)


class Routes:
    """The middleware, which runs before vLLM checks its API key.

    So it does not answer for the route, but adds the route to the app, which is behind that check.
    """

    def __init__(self, app: ASGIApp) -> None:
        self.app = app
        self._token = os.fsencode(os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip())
        self._is_on = False
        self._calls: Calls | None = None

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" and allows(ROUTES):
            await self._start(scope["app"])
        method = path = ""
        if self._is_on and scope["type"] == "http":
            path = scope["path"].removeprefix(scope.get("root_path", "")).rstrip("/")
            method = scope["method"]
        app = partial(with_error_event, self.app) if path == "/v1/responses" else self.app
        if path == "/load" and self._calls:
            self._calls.mend_load(scope["app"].state)
        if (method, path) == ("GET", "/metrics"):
            await self._extend_metrics(scope, receive, send)
        elif method == "POST" and self._calls:
            await self._calls.serve(app, scope, receive, send)
        else:
            await app(scope, receive, send)

    async def _start(self, app: Any) -> None:
        """Set up, once the engines are up and before the server takes requests."""
        if (client := app.state.engine_client) is None:  # A server may only render prompts.
            return
        self._poller = StatusPoller(client, app.state.vllm_config.model_config.served_model_name)
        await self._poller.start()
        if not fault_in(BACKLOG):  # The engine warns of these two.
            discount_held(client, self._poller.held, note_surplus)
        if not fault_in(DRAIN) and client.engine_core.client_count > 1:
            refuse_held_before_leaving(client, lambda: self._poller.is_admitting)
        if allows(CALLS):
            keep_refusals_out_of_the_log()
            with suppress(WakmanError):  # The engine has told of bad settings, and serves as stock.
                given = given_settings(app.state.vllm_config.additional_config)
                self._calls = Calls(client, parse_settings(given), self._poller)
        if self._token:
            app.router.routes.insert(0, Route(PATH, self._answer, methods=["GET", "PUT"]))
        self._is_on = True

    async def _answer(self, request: Request) -> JSONResponse:
        try:
            given = request.headers.get(TOKEN_HEADER, "").encode("latin-1")
            if not hmac.compare_digest(given, self._token):
                raise _RefusalError(401, f"this route needs the admin token in {TOKEN_HEADER}")
            command = await _read_command(request) if request.method == "PUT" else {}
            try:
                replies = await asyncio.wait_for(self._poller.ask(command), _CONTROL_SECONDS)
            except Exception:
                raise _RefusalError(503, "the engine gave no answer; is wakman in it?") from None
            for reply in replies:
                if "error" in reply:
                    raise _RefusalError(reply["code"], reply["error"])
        except _RefusalError as refusal:
            return refusal.response
        return JSONResponse({**replies[0], "engines": replies})

    async def _extend_metrics(self, scope: Scope, receive: Receive, send: Send) -> None:
        extend = False
        try:
            ours = self._poller.scrape()
        except Exception as error:  # vLLM's own metrics must still get through.
            logger.debug("wakman has no metrics: %s.", describe(error))
            ours = b""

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
        await self.app({**scope, "headers": headers}, receive, send_with_ours)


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
    if command and command.keys() <= {"admission", "max_hold"}:
        if not all(isinstance(value, str | int | float) for value in command.values()):
            raise _RefusalError(400, _BODIES)
        return {key: json.dumps(value).strip('"') for key, value in command.items()}
    key = next((key for key in ("mode", "policy") if key in command), "selector")
    name, flags = command.get(key), ("warm", "reset") if key == "policy" else ()
    if not isinstance(name, str) or not name.isprintable() or set(command) - {key, *flags}:
        raise _RefusalError(400, _BODIES)
    if not all(isinstance(command.get(flag, False), bool) for flag in flags):
        raise _RefusalError(400, "warm and reset must be true or false")
    return command
