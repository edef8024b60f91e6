"""Keeps the engines' latest statuses in the API server, so that a scrape never waits for one.

An engine answers only between its steps, and a step of a long prefill can take a second or more.
"""

import asyncio
import time
from collections.abc import Iterable
from contextlib import suppress
from typing import Any

from wakman.control.log import describe, logger
from wakman.vllm import metrics
from wakman.vllm.entry_points import ENGINE_METHOD
from wakman.vllm.internals import call_engines
from wakman.vllm.status import HOLDS, Status

POLL_SECONDS = 1.0
_FIRST_ANSWER_SECONDS = 5.0
_HURRY_SECONDS = 5.0  # Each round of the shadows delays a step, and a router scrapes all the time.


class StatusPoller:
    """Asks the engines behind an `AsyncLLM` once a second, however often the server is scraped."""

    def __init__(self, client: Any, model_name: str) -> None:
        self._client, self._model_name = client, model_name
        self._statuses: list[Status] = []
        self._reasons: dict[str, str] = {}
        self.is_admitting = False
        self._text: bytes | None = None
        self._scraped, self._tried = asyncio.Event(), asyncio.Event()

    async def start(self) -> None:
        """Begin to poll. This waits for the first answers, so that the first scrape has them."""
        self._task = asyncio.create_task(self._poll())
        with suppress(TimeoutError):
            await asyncio.wait_for(self._tried.wait(), _FIRST_ANSWER_SECONDS)

    async def ask(self, command: dict[str, Any], hurry: bool = True) -> list[Status]:
        """Return each engine's answer. With `hurry`, its shadows catch up for the next one."""
        replies = await asyncio.gather(*call_engines(self._client, ENGINE_METHOD, command, hurry))
        holds = [each["admission"].pop(HOLDS) for each in replies if each.get("admission")]
        if not any("error" in reply for reply in replies):
            self._statuses, self._text = replies, None
            self.is_admitting = bool(holds)
            self._reasons = {id_: why for each in holds for why in each for id_ in each[why]}
        return replies

    def scrape(self) -> bytes:
        """Return the latest statuses in Prometheus's text format."""
        self._scraped.set()
        if self._text is None:
            self._text = metrics.render(self._statuses, self._model_name) if self._statuses else b""
        return self._text

    def hold_of(self, requests: Iterable[str]) -> str:
        """Return why one of these requests is held, or ""."""
        return next(filter(None, map(self._reasons.get, requests)), "")

    def held(self, key: str) -> int:
        """Return the sum over the engines of a count in their `admission`."""
        return sum(each["admission"][key] for each in self._statuses if each.get("admission"))

    async def _poll(self) -> None:
        rests_until = 0.0
        while True:
            # The shadows' thread shares the GIL with the model, so it is woken only for a reader.
            if hurry := self._scraped.is_set() and time.monotonic() >= rests_until:
                rests_until = time.monotonic() + _HURRY_SECONDS
                self._scraped.clear()
            try:
                await self.ask({}, hurry)
            except Exception as error:
                logger.debug("wakman has no status: %s.", describe(error))
                self._tried.set()
                self._scraped.clear()
                await self._scraped.wait()  # vLLM logs each call that fails.
            self._tried.set()
            await asyncio.sleep(POLL_SECONDS)
