"""Wait for what a user's async tool or reward returns. All run on one event loop, so they may share a client."""

import asyncio
import functools
import inspect
import os
import threading
from typing import Any

_STARTING = threading.Lock()


def awaited(result: Any, *, cancel_after: float) -> Any:
    """`result` itself, unless it is awaitable."""
    if not inspect.isawaitable(result):
        return result

    async def outcome() -> tuple[Any, BaseException | None]:
        try:
            async with asyncio.timeout(cancel_after):
                return await result, None
        except BaseException as error:  # a SystemExit would end the loop
            return None, error

    with _STARTING:
        loop = _loop(os.getpid())
    value, error = asyncio.run_coroutine_threadsafe(outcome(), loop).result()
    if isinstance(error, asyncio.CancelledError):
        raise RuntimeError("it was cancelled") from error
    if error:
        raise error
    return value


@functools.cache  # by process, since a fork has no threads
def _loop(_: int) -> asyncio.AbstractEventLoop:
    loop = asyncio.new_event_loop()
    threading.Thread(target=loop.run_forever, name="event loop", daemon=True).start()
    return loop
