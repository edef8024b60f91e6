"""Refuses the held requests of a server that gets SIGTERM, so that their clients retry elsewhere.

Let go together, they would thrash the pool, and most would still wait when the drain ends.
"""

import asyncio
from collections.abc import Callable
from contextlib import suppress
from functools import cache
from typing import Any

from wakman.control.log import logger
from wakman.vllm.entry_points import REFUSE_METHOD
from wakman.vllm.internals import HANDLE_SHUTDOWN, call_engines, refuse
from wakman.vllm.patches import Patches

_ANSWER_SECONDS, _SENDING_SECONDS = 5.0, 0.2


@cache
def refuse_held_at_shutdown() -> None:
    """Set up an engine's process.

    The engine is still being built and its scheduler cannot reach it, so this wraps its class.
    """
    from vllm.v1.engine.core import EngineCoreProc

    stock = getattr(EngineCoreProc, HANDLE_SHUTDOWN)

    def handle_shutdown(core: Any, *more: object, **named: object) -> object:
        if not core.is_running():
            _refuse_held(core)
        return stock(core, *more, **named)

    setattr(EngineCoreProc, HANDLE_SHUTDOWN, handle_shutdown)
    setattr(EngineCoreProc, REFUSE_METHOD, _refuse_held)


def _refuse_held(core: Any) -> None:
    plugin = core.scheduler.wakman
    try:
        if plugin.admission_hooks and (held := plugin.admission_hooks.may_be_held()):
            refuse(core, held, "The server is shutting down. Retry this request.")
            logger.info("wakman refused %d waiting requests for the shutdown.", len(held))
    except Exception as error:
        plugin.fall_back(error)


def refuse_held_before_leaving(client: Any, is_admitting: Callable[[], bool]) -> None:
    """Set up one of several API servers, which vLLM stops before it tells the engines."""
    loop = asyncio.get_running_loop()

    async def ask_engines() -> None:
        await asyncio.gather(*call_engines(client, REFUSE_METHOD))
        await asyncio.sleep(_SENDING_SECONDS)  # The refusals came first, and go on to the clients.

    def shutdown(*arguments: object, **keywords: object) -> object:
        """vLLM calls this first from a thread, while the event loop still serves."""
        patches.undo()
        with suppress(Exception):  # The engines may be dead already.
            if not client.errored and is_admitting():
                asyncio.run_coroutine_threadsafe(ask_engines(), loop).result(_ANSWER_SECONDS)
        return stock(*arguments, **keywords)

    stock = (patches := Patches()).wrap(client, "shutdown", shutdown)
