"""Python functions as logits processors, and the thread that runs one for the engine."""

import atexit
import weakref
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from . import _native
from ._tools import start_thread
from ._waiting import items, logger
from .errors import InvalidRequestError

if TYPE_CHECKING:
    import numpy
    from numpy.typing import NDArray

LogitsProcessor = Callable[["NDArray[numpy.intc]", "NDArray[numpy.float32]"], Any]
"""Is given the ids of the prompt and the output so far, and a logit for each token. It returns new logits, or changes
those that it was given and returns None."""

_open_queues: weakref.WeakSet[_native.LogitsQueue] = weakref.WeakSet()


@atexit.register
def _close_queues() -> None:
    """Lets go of any engine that is waiting for a thread which Python is about to stop."""
    for queue in list(_open_queues):
        queue.close()


def new_queue(processor: object) -> _native.LogitsQueue:
    """The engine's side of a processor, for one request."""
    if not callable(processor):
        raise InvalidRequestError("`logits_processor` must be a function of token ids and logits", "logits_processor")
    queue = _native.LogitsQueue()
    _open_queues.add(queue)
    return queue


def start_processing(processor: LogitsProcessor, queue: _native.LogitsQueue) -> None:
    """Runs `processor` in the background for each token, until the request ends."""
    start_thread(_process, processor, queue)


def _process(processor: LogitsProcessor, queue: _native.LogitsQueue) -> None:
    import numpy

    for _ in items(queue.calls):
        tokens, raw_logits = queue.arguments()
        logits = numpy.frombuffer(bytearray(raw_logits), numpy.float32)
        try:
            changed = processor(numpy.frombuffer(tokens, numpy.intc), logits)
            queue.respond(numpy.asarray(logits if changed is None else changed, numpy.float32).tobytes())
        except BaseException as error:  # The engine waits for a response, so even `SystemExit` must give one.
            logger.debug("a logits processor failed", exc_info=True)
            queue.fail(f"{type(error).__name__}: {error}".encode(errors="replace").decode())
