"""What decides the order of a run's data, so that a resumed run gets the batches that it would have had."""

import random
from typing import Any

import numpy as np

from keras_optx.backends import backend
from keras_optx.backends.keras_data import TrainingData
from keras_optx.saving import archive


class Order:
    """Notes the generators of random numbers at each moment when data may be shuffled, and replays those moments.

    `saved` is a checkpoint that holds what `take` gave, or is empty.
    """

    def __init__(self, data: TrainingData, saved: Any) -> None:
        self._data = data
        self._seed = data.fix_order(saved.get("order_seed"))
        self._at_save, self._at_epoch, self._pass = (
            archive.loaded(saved.get(key)) for key in ("random", "random_at_epoch", "start_of_pass")
        )
        self._at_iterator: Any = None
        self._for_iterator: Any = None  # While the epoch before the saved pass is replayed.
        data.before_each_iterator(self._note_iterator)

    def take(self) -> dict[str, Any]:
        return {
            "random": self._states(),
            "random_at_epoch": self._at_epoch,
            "start_of_pass": self._pass,
            "order_seed": self._seed,
        }

    def begin_epoch(self, epoch: int) -> None:
        self._at_epoch = self._states()
        if self._data.starts_anew:
            at_iterator = self._at_iterator if self._data.has_iterator else None
            self._pass = {"epoch": epoch, "random": self._at_epoch, "random_at_iterator": at_iterator}

    def _note_iterator(self) -> None:
        """With `steps_per_epoch`, Keras makes it as the pass before ends. A loader with workers shuffles then."""
        if self._for_iterator is not None and self._data.has_iterator:
            self._set(self._for_iterator)
        self._at_iterator = self._states()

    def pass_epochs(self, first: int, stop: int) -> None:
        if self._pass and self._pass["epoch"] >= first:
            for epoch in range(first, self._pass["epoch"]):
                self._for_iterator = self._pass["random_at_iterator"] if epoch + 1 == self._pass["epoch"] else None
                self._data.pass_epochs(1)
            self._for_iterator, first = None, self._pass["epoch"]
            self._set(self._pass["random"])
        self._data.pass_epochs(stop - first)

    def pass_batches(self, count: int) -> bool:
        """Returns whether the epoch has any more."""
        self._set(self._at_epoch)
        if has_more := self._data.pass_batches(count, then=self.go_on):
            self._at_save = self._states()  # The next batch may have been read.
        return has_more

    def go_on(self) -> None:
        """Sets the generators to where the saved run left them."""
        self._set(self._at_save)

    def _states(self) -> dict[str, Any]:
        return {
            "python": random.getstate(),
            "numpy": np.random.get_state(),
            backend.name: backend.random_state(),
            "loader": [generator.get_state().numpy() for generator in self._data.generators],
        }

    def _set(self, states: Any) -> None:
        if states is None:
            return
        random.setstate(states["python"])
        np.random.set_state(states["numpy"])
        if backend.name in states:
            backend.set_random_state(states[backend.name])
        for generator, state in zip(self._data.generators, states.get("loader", ()), strict=False):
            generator.set_state(generator.get_state().new_tensor(state))
