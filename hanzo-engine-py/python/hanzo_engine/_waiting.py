"""Waiting for native tasks, in a thread or on an event loop.

A task is polled with a queue and a token. If it is not ready, the queue gets that token when it can go on. A thread
waits on a queue of its own. Event loops cannot block, so one relay thread waits on a queue for all of them.
"""

import asyncio
import contextlib
import itertools
import logging
import os
import threading
from collections.abc import AsyncGenerator, Callable, Generator

from ._native import Task, WakeQueue, take_logs

TICK_MILLISECONDS = 50
"""The longest that Ctrl-C or a progress bar has to wait."""

logger = logging.getLogger("hanzo_engine")
logger.addHandler(logging.NullHandler())


def poll(task: Task, queue: WakeQueue, token: int) -> tuple[str | None, bool]:
    """The task's next item if it is ready, and whether the task has ended. It also passes on the engine's log."""
    try:
        return task.poll(queue, token)
    finally:
        for level, message in take_logs():
            logger.log(level, "%s", message)


def items(task: Task, on_tick: Callable[[], None] = lambda: None) -> Generator[str, None, None]:
    """Yields the task's items, blocking for each. However the iteration ends, the task is closed."""
    queue = WakeQueue()
    with contextlib.closing(task):
        while True:
            item, ended = poll(task, queue, 0)
            if ended:
                return
            if item is None:
                queue.wait(TICK_MILLISECONDS)
                on_tick()
            else:
                yield item


class WakeRelay:
    """Wakes the coroutines of every event loop from one thread, which runs only while one of them waits."""

    def __init__(self) -> None:
        self.reset()

    def reset(self) -> None:
        """Starts afresh. A forked child must, since it has neither the thread nor the loops."""
        self.queue = WakeQueue()
        self._tokens = itertools.count()
        self._waiters: dict[int, tuple[asyncio.AbstractEventLoop, asyncio.Event]] = {}
        self._lock = threading.Lock()
        self._running = False

    @contextlib.contextmanager
    def register(self) -> Generator[tuple[int, asyncio.Event], None, None]:
        """Gives a new token, and an event that is set whenever the queue gets that token."""
        token = next(self._tokens)
        woken = asyncio.Event()
        with self._lock:
            self._waiters[token] = (asyncio.get_running_loop(), woken)
            if not self._running:
                threading.Thread(target=self._run, name="hanzo-engine-relay", daemon=True).start()
                self._running = True
        try:
            yield token, woken
        finally:
            self._waiters.pop(token, None)

    def _run(self) -> None:
        while True:
            for token in self.queue.wait(TICK_MILLISECONDS):
                if waiter := self._waiters.get(token):
                    loop, woken = waiter
                    with contextlib.suppress(RuntimeError):  # The loop has closed.
                        loop.call_soon_threadsafe(woken.set)
            with self._lock:
                if not self._waiters:
                    self._running = False
                    return


relay = WakeRelay()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=relay.reset)


async def next_item(task: Task, on_tick: Callable[[], None] | None = None) -> str | None:
    """The task's next item, or None after its last."""
    with relay.register() as (token, woken):
        while True:
            woken.clear()
            item, ended = poll(task, relay.queue, token)
            if ended or item is not None:
                return item
            if on_tick is not None:
                on_tick()
                asyncio.get_running_loop().call_later(TICK_MILLISECONDS / 1000, woken.set)
            await woken.wait()


async def async_items(task: Task) -> AsyncGenerator[str, None]:
    """Like `items`, on an event loop."""
    with contextlib.closing(task):
        while (item := await next_item(task)) is not None:
            yield item
