"""Keeps a step whole: one thread at a time plans, traces or eagerly runs one, and signals wait for its end."""

import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from keras_optx.engine.signals import STOPPING, HeldSignals
from keras_optx.interface import system
from keras_optx.interface.types import Function

# One for the process and not for each optimizer, because optimizers can share variables.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


system.after_fork(_renew_lock)  # The thread that held it is not in the child.


def exclusive(function: Function) -> Function:
    """Has `function` hold the process's lock. Replicas must meet before that, or one would wait while holding it."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            return function(*args, **kwargs)

    return cast(Function, run)


def in_a_new_thread(function: Callable[[], Any]) -> Any:
    """Calls `function` outside all of this thread's scopes and traces. It may take steps, even in the middle of one."""
    has_ended = threading.Condition(_lock)

    def announce(_: object) -> None:
        with has_ended:
            has_ended.notify()

    pool = concurrent.futures.ThreadPoolExecutor(1)
    (future := pool.submit(function)).add_done_callback(announce)
    pool.shutdown(wait=False)  # After Ctrl-C, this thread has the lock again, and would wait for ever.
    with has_ended:
        has_ended.wait_for(future.done)  # Waiting gives up the lock.
    return future.result()


@contextlib.contextmanager
def uninterrupted(unless: Callable[[], bool] = lambda: False) -> Iterator[HeldSignals]:
    """A scope that puts off Ctrl-C, and any signal to stop that has a handler, since handlers often save the run.

    A second signal goes through, in case the step is compiling or stuck. So does one that comes while `unless()` holds.
    """
    with HeldSignals(lambda number, handler: callable(handler), STOPPING, unless) as signals:
        yield signals
