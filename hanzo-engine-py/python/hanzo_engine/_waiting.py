"""Waiting for native tasks, in a thread or on an event loop."""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator

from ._native import Doorbell, Task, take_logs

TICK_MILLISECONDS = 50
"""The longest that Ctrl-C or a progress bar has to wait."""

logger = logging.getLogger("hanzo_engine")
logger.addHandler(logging.NullHandler())


def poll(task: Task, bell: Doorbell, ticket: int) -> tuple[str | None, bool]:
    try:
        return task.poll(bell, ticket)
    finally:
        for level, message in take_logs():
            logger.log(level, "%s", message)


def items(task: Task, on_tick: Callable[[], None] = lambda: None) -> Generator[str, None, None]:
    """The task's items. However the iteration ends, the task is closed."""
    bell = Doorbell()
    with contextlib.closing(task):
        while True:
            item, ended = poll(task, bell, 0)
            if ended:
                return
            if item is None:
                bell.wait(TICK_MILLISECONDS)
                on_tick()
            else:
                yield item


class Relay:
    """One thread that hears the bell for every event loop, and runs only while something waits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        self.bell = Doorbell()
        self._tickets = itertools.count()
        self._waiters: dict[int, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def listening(self) -> Generator[tuple[int, asyncio.Event], None, None]:
        """A ticket, and an event that is set when the bell rings with it."""
        ticket, rung = next(self._tickets), asyncio.Event()
        with self._lock:
            self._waiters[ticket] = (asyncio.get_running_loop(), rung)
            if not self._running:
                threading.Thread(target=self._relay, name="hanzo-engine-relay", daemon=True).start()
                self._running = True
        try:
            yield ticket, rung
        finally:
            self._waiters.pop(ticket, None)

    def _relay(self) -> None:
        while True:
            for loop, rung in filter(None, map(self._waiters.get, self.bell.wait(TICK_MILLISECONDS))):
                with contextlib.suppress(RuntimeError):  # The loop has closed.
                    loop.call_soon_threadsafe(rung.set)
            with self._lock:
                self._running = bool(self._waiters)
                if not self._running:
                    return


relay = Relay()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=relay.reset)


async def next_item(task: Task, on_tick: Callable[[], None] | None = None) -> str | None:
    """The task's next item, or None after its last."""
    with relay.listening() as (ticket, rung):
        while True:
            rung.clear()
            item, ended = poll(task, relay.bell, ticket)
            if ended or item is not None:
                return item
            if on_tick is not None:
                on_tick()
                asyncio.get_running_loop().call_later(TICK_MILLISECONDS / 1000, rung.set)
            await rung.wait()


async def async_items(task: Task) -> AsyncGenerator[str, None]:
    """Like `items`, on an event loop."""
    with contextlib.closing(task):
        while (item := await next_item(task)) is not None:
            yield item
