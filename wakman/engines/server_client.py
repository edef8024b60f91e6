"""Talks to a running vLLM server. It follows no redirect and uses no proxy, as it bears secrets."""

import json
import os
import socket
from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager, suppress
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from typing import Any, NamedTuple
from urllib.parse import urlsplit

from wakman.control.settings import ADMIN_TOKEN_VARIABLE
from wakman.errors import WakmanError

_TIMEOUT_SECONDS = 600


class BusyServerError(WakmanError):
    """The server cannot obey in its present state."""


class Completion(NamedTuple):
    tokens: list[int]
    hit_tokens: int


class ServerClient:
    def __init__(self, url: str) -> None:
        try:
            parts = urlsplit(url)
            self._address = (parts.hostname or "", parts.port)
        except ValueError:
            parts = urlsplit("")
        if parts.scheme not in ("http", "https") or not parts.hostname or parts.username:
            raise WakmanError("engine.url must look like http://127.0.0.1:8000")
        self._url, self._root = url, parts.path.rstrip("/").removesuffix("/v1")
        self._connection = HTTPSConnection if parts.scheme == "https" else HTTPConnection
        self._token = os.environ.get(ADMIN_TOKEN_VARIABLE, "").strip()
        self._api_key = os.environ.get("VLLM_API_KEY", "").strip()
        self._sockets: set[socket.socket] = set()
        if not self._token:
            raise WakmanError(f"engine=server needs the server's {ADMIN_TOKEN_VARIABLE}")

    def control(self, **command: Any) -> dict[str, Any]:
        """The status, after the command if there is one."""
        method = "PUT" if command else "GET"
        with self._call(method, "/v1/wakman", command, admin=True) as response:
            return json.load(response)

    def model(self) -> dict[str, Any]:
        with self._call("GET", "/v1/models", {}) as response:
            return json.load(response)["data"][0]

    def complete(
        self,
        model: str,
        prompt: list[int],
        output_tokens: int,
        on_first_token: Callable[[], None] = lambda: None,
        headers: dict[str, str] | None = None,
    ) -> Completion:
        body = {
            "model": model,
            "prompt": prompt,
            "max_tokens": output_tokens,
            "ignore_eos": True,
            "temperature": 0,
            "return_token_ids": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        is_first, usage = True, None
        tokens: list[int] = []
        with self._call("POST", "/v1/completions", body, more=headers) as response:
            for line in response:
                if not line.startswith(b"data: {"):
                    continue
                chunk = json.loads(line.removeprefix(b"data: "))
                if "error" in chunk:
                    raise WakmanError(f"{self._url} failed a request: {_message(chunk)}")
                if is_first:
                    on_first_token()
                    is_first = False
                for choice in chunk["choices"]:
                    tokens += choice.get("token_ids") or ()
                usage = chunk.get("usage") or usage
        if usage is None:
            raise WakmanError(f"{self._url} broke off a reply")
        if usage.get("prompt_tokens_details") is None:
            raise WakmanError(
                f"start the server at {self._url} with --enable-prompt-tokens-details"
            )
        hit_tokens = usage["prompt_tokens_details"]["cached_tokens"] or 0
        return Completion(tokens, hit_tokens)

    def hang_up(self) -> None:
        """Break off the calls that other threads have open. The server aborts their requests."""
        for each in self._sockets.copy():
            with suppress(OSError):
                each.shutdown(socket.SHUT_RDWR)

    @contextmanager
    def _connected(self) -> Iterator[HTTPConnection]:
        with closing(self._connection(*self._address, timeout=_TIMEOUT_SECONDS)) as connection:
            connection.connect()
            self._sockets.add(opened := connection.sock)
            try:
                yield connection
            finally:
                self._sockets.discard(opened)

    @contextmanager
    def _call(
        self,
        method: str,
        path: str,
        body: dict[str, Any],
        admin: bool = False,
        more: dict[str, str] | None = None,
    ) -> Iterator[HTTPResponse]:
        headers = {"Content-Type": "application/json", **(more or {})}
        if self._api_key:
            headers["Authorization"] = f"Bearer {self._api_key}"
        content = json.dumps(body) if body else None
        if admin:
            headers["X-Wakman-Token"] = self._token
        try:
            with self._connected() as connection:
                connection.request(method, self._root + path, content, headers)
                response = connection.getresponse()
                if response.status != 200:
                    kind = BusyServerError if response.status == 409 else WakmanError
                    raise kind(self._refusal(path, response))
                yield response
        except (OSError, HTTPException, json.JSONDecodeError) as error:
            raise WakmanError(f"no usable answer from {self._url}: {error}") from error

    def _refusal(self, path: str, response: HTTPResponse) -> str:
        hint = {
            401: f"check {ADMIN_TOKEN_VARIABLE} and VLLM_API_KEY",
            404: f"start it with `wakman serve`, and with {ADMIN_TOKEN_VARIABLE} set",
        }.get(response.status) or _message(json.load(response))
        return f"{self._url} answered {path} with HTTP {response.status}: {hint}"


def _message(body: Any) -> str:
    error = body.get("error", body) if isinstance(body, dict) else body
    return str(error.get("message", error) if isinstance(error, dict) else error)[:300]
