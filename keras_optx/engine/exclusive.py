"""Lets one thread at a time plan, trace or eagerly run a step."""

import functools
import os
import threading
from typing import Any, cast

from keras_optx.backends.types import Function

# One for the process and not for each optimizer, because optimizers can share variables.
_lock = threading.RLock()


def _renew_lock() -> None:
    global _lock
    _lock = threading.RLock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_renew_lock)  # The thread that held it is not in the child.


def exclusive(function: Function) -> Function:
    """Not for what replicas call before they meet: one would wait for the others while holding the lock."""

    @functools.wraps(function)
    def run(*args: Any, **kwargs: Any) -> Any:
        with _lock:
            return function(*args, **kwargs)

    return cast(Function, run)
