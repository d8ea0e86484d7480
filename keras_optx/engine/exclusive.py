"""Keeps a step whole: one thread at a time plans, traces or eagerly runs one, and signals wait for its end."""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which takes longer than a small step.
import concurrent.futures
import contextlib
import functools
import threading
from collections.abc import Callable, Iterator
from typing import Any, cast

from keras_optx import system
from keras_optx.backends.types import Function

# One for the process and not for each optimizer, because optimizers can share variables.
_lock = threading.RLock()

# Those that stop a run, and whose handlers often save it.
_STOPPING = [*system.INTERRUPTIONS, *system.TERMINATIONS]


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


system.after_fork(_renew_lock)  # The thread that held it is not in the child.


def exclusive(function: Function) -> Function:
    """Not for what replicas call before they meet: one would wait for the others while holding the lock."""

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
def uninterrupted(unless: Callable[[], bool] = lambda: False) -> Iterator[Callable[[], None]]:
    """Puts off Ctrl-C until the end. A second one goes through, in case the step is compiling or stuck.

    So does one that comes while `unless()` holds. The scope gives a function that passes on any signal that waits.
    """
    is_main = threading.current_thread() is threading.main_thread()
    handlers: dict[int, Any] = {n: h for n in _STOPPING if is_main and callable(h := _signal.getsignal(n))}
    waiting: dict[int, Any] = {}

    def wait(number: int, frame: Any) -> None:
        if number in waiting or unless():
            handlers[number](number, waiting.pop(number, frame))
        else:
            waiting[number] = frame

    def pass_on() -> None:
        while waiting:
            number, frame = waiting.popitem()
            handlers[number](number, frame)

    try:
        for number in handlers:
            _signal.signal(number, wait)
        yield pass_on
    finally:
        for number, handler in handlers.items():
            if _signal.getsignal(number) is wait:  # A callback may have set a handler of its own.
                _signal.signal(number, handler)
        pass_on()
