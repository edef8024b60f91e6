"""The calls that a weightless server answers flat out, through wakman's middleware and past it.

One server takes both kinds in turn, so that nothing else differs. Half of the calls stream, and all
name a timeout and a tenant.
"""

import asyncio
import socket
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from tempfile import TemporaryFile
from typing import Any
from urllib.request import urlopen

import numpy as np

from wakman.errors import WakmanError
from wakman.scripts.benchmarks.race import Race, in_turn
from wakman.vllm.entry_points import ROUTES

CALLS, SLICES = 128, 16
"""A round has this many slices of calls of each kind, since a machine's speed wanders quickly."""

_CLIENTS, _PAST = 32, "x-bench-past"
_HEADERS = {"x-stainless-read-timeout": "600", "x-team": "bench"}


class Bypass:
    """A middleware that stands outside wakman's, and leads some calls past it."""

    def __init__(self, app: Any) -> None:
        self._ours = app

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        is_past = (_PAST.encode(), b"1") in scope.get("headers", ())
        await (self._ours.app if is_past else self._ours)(scope, receive, send)


def race(rounds: int) -> Race:
    with _server() as url:
        runners = [partial(_seconds, url, {_PAST: past}) for past in "01"]
        seconds = in_turn(runners, rounds * SLICES).reshape(2, rounds, SLICES)
    ours, bare = CALLS / np.mean(seconds, axis=2)
    return Race(ours, bare, "calls a second", f"{_CLIENTS} clients, and replies of 32 tokens")


def _seconds(url: str, headers: dict[str, str]) -> float:
    from aiohttp import ClientSession  # vLLM brings it.

    async def client(session: ClientSession, numbers: Iterator[int]) -> None:
        for number in numbers:
            chat = [{"role": "user", "content": f"{time.time():<1000}"}]
            body = {"messages": chat, "max_tokens": 32, "stream": bool(number % 2)}
            async with session.post(f"{url}/v1/chat/completions", json=body) as response:
                await response.read()

    async def crowd() -> float:
        async with ClientSession(headers=_HEADERS | headers, raise_for_status=True) as session:
            numbers, started = iter(range(CALLS)), time.perf_counter()
            await asyncio.gather(*(client(session, numbers) for _ in range(_CLIENTS)))
            return time.perf_counter() - started

    return asyncio.run(crowd())


@contextmanager
def _server() -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-c", "from wakman.scripts.main import main; main()", "serve"]
    command += ["--weightless", "--arms", "serving", "--tenant", "header:x-team"]
    command += ["--middleware", ROUTES, "--middleware", f"{__name__}.{Bypass.__name__}"]
    command += ["--port", str(port), "--disable-uvicorn-access-log"]
    url = f"http://127.0.0.1:{port}"
    with TemporaryFile() as log, subprocess.Popen(command, stdout=log, stderr=log) as process:
        try:
            while process.poll() is None:
                with suppress(OSError), urlopen(f"{url}/health"):
                    break
                time.sleep(0.5)
            else:
                log.seek(0)
                raise WakmanError(f"the server did not start: {log.read()[-2000:].decode()}")
            yield url
        finally:
            process.terminate()
