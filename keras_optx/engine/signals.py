"""Puts off the signals that stop a run, until a step is whole or the run is saved."""

import _signal  # type: ignore[import-not-found]  # `signal` converts to enums, which takes longer than a small step.
import os
import threading
from collections.abc import Callable, Container
from typing import Any, Self

from keras_optx.interface import system

STOPPING = [*system.INTERRUPTIONS, *system.TERMINATIONS]


class HeldSignals:
    """A scope in which signals wait for `pass_on`, or for the scope's end. It holds none outside the main thread.

    Args:
        holds: Given a signal and its present handler, says whether that signal is to wait.
        impatient: The signals that go through when they arrive for the second time.
        unless: Says whether a signal that arrives now can go through at once.
    """

    def __init__(
        self, holds: Callable[[int, Any], bool], impatient: Container[int], unless: Callable[[], bool] = lambda: False
    ) -> None:
        self.waiting: dict[int, Any] = {}  # The signals that have arrived, each with the frame that it interrupted.
        self._holds, self._impatient, self._unless = holds, impatient, unless
        self._handlers: dict[int, Any] = {}
        self._process = os.getpid()

    def __enter__(self) -> Self:
        if threading.current_thread() is threading.main_thread():
            self._handlers = {n: handler for n in STOPPING if self._holds(n, handler := _signal.getsignal(n))}
        try:
            for number in self._handlers:
                _signal.signal(number, self._receive)
        except BaseException:  # A signal that is not held yet has raised.
            self.__exit__()
            raise
        return self

    def __exit__(self, *error: object) -> None:
        for number, handler in self._handlers.items():
            if _signal.getsignal(number) == self._receive:  # A callback may have set a handler of its own.
                _signal.signal(number, handler)
        self.pass_on()

    def pass_on(self) -> None:
        """Gives each waiting signal to the handler that it had before, which by default ends the process."""
        while self.waiting:
            self._deliver(*self.waiting.popitem())

    def _receive(self, number: int, frame: Any) -> None:
        is_impatient = number in self.waiting and number in self._impatient
        if is_impatient or self._is_in_forked_child() or self._unless():
            self._deliver(number, self.waiting.pop(number, frame))
        else:
            self.waiting[number] = frame

    def _deliver(self, number: int, frame: Any) -> None:
        handler = self._handlers[number]
        if callable(handler):
            handler(number, frame)
        elif handler == _signal.SIG_DFL:
            if not self._is_in_forked_child():
                system.end_shielded_processes()
            _signal.signal(number, handler)
            _signal.raise_signal(number)

    def _is_in_forked_child(self) -> bool:
        return os.getpid() != self._process
