"""Putting off a signal until the run can be saved."""

import contextlib
import os
import signal
import threading
from collections.abc import Iterator
from typing import Any

from keras_optx import system


class Termination:
    """Holds back `SIGTERM`, and any other signal to stop for which the script has a handler of its own."""

    def __init__(self) -> None:
        self.waiting: int | None = None  # The signal that has arrived and is not yet passed on.
        self._earlier: dict[int, Any] = {}
        self._process = os.getpid()

    @contextlib.contextmanager
    def deferred(self) -> Iterator[None]:
        is_main = threading.current_thread() is threading.main_thread()
        for number in (*system.TERMINATIONS, *system.INTERRUPTIONS) if is_main else ():
            handler = signal.getsignal(number)
            is_the_scripts = callable(handler) and handler is not signal.default_int_handler
            if is_the_scripts or (number in system.TERMINATIONS and handler is not None):
                self._earlier[number] = signal.signal(number, self._note)
        try:
            yield
        finally:
            for taken, earlier in self._earlier.items():
                if signal.getsignal(taken) == self._note:  # A callback may have put back an older one.
                    signal.signal(taken, earlier)
            self.pass_on()

    def _note(self, number: int, frame: Any) -> None:
        is_impatient = number == self.waiting == signal.SIGINT
        self.waiting = number
        if is_impatient or os.getpid() != self._process:  # A child has been forked with this handler.
            self.pass_on()

    def pass_on(self) -> None:
        """Gives the waiting signal to the handler that was there before, which by default ends the process."""
        number, self.waiting = self.waiting, None
        if number is None:
            return
        if self._earlier[number] is signal.SIG_DFL and os.getpid() == self._process:
            system.end_shielded_processes()
        own = signal.signal(number, self._earlier[number])
        try:
            signal.raise_signal(number)
        finally:
            signal.signal(number, own)
