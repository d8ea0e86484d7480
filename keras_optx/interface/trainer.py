"""How Keras's `fit` works on a backend, and what resuming a run needs from the framework."""

import contextlib
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from typing import Any

import keras

from keras_optx.interface.types import Variable

# The tables whose gradients have to be sent as rows, and those that gain from it. `None` without an optimizer of ours.
Tables = tuple[list[Variable], list[Variable]] | None


class Trainer:
    # Whether `fit` takes the values out of the variables, and pairs them up with the variables again by position.
    is_stateless = hasattr(keras.Model, "state_sync")
    donates_state = False  # Whether a step deletes the arrays that it was given.
    keeps_its_trace = False  # Whether `fit` would miss that layers have been frozen or unfrozen.
    has_uncompiled_graphs = False  # Whether a traced step can leave some of its parts out of XLA.
    reads_batches_itself = False  # Whether `fit` reads the batches before each step, or hands the step an iterator.

    def preparing_to_train(self, model: Any, tables: Callable[[], Tables]) -> AbstractContextManager[Any]:
        """A scope for Keras to make the model's step in. Where processes average gradients, `tables` go by rows."""
        return contextlib.nullcontext()

    def mend_after_failed_step(self, model: keras.Model, error: BaseException, *arguments: Any) -> None:
        """Leaves the model usable after its `train_function`, which was given those arguments, has raised."""

    def carried_over(self, state: Any) -> Any:
        """State of ours that a stateless step has returned, ready for the next step, or `None` if it is lost."""
        return state

    def checkpointing(self, engine: Any, io: Any) -> Any:
        """What `tf.train.Checkpoint` sees of an optimizer, or `None` on another framework."""
        return None

    def joins_batches(self, epochs: Any) -> bool:
        """Whether one item of the data in `epochs`, Keras's iterator over epochs, holds all the batches of a call."""
        return False

    def of_each_replica(self, model: keras.Model, batch: Any) -> Sequence[Any]:
        """The part of a batch that each replica in this process trains on."""
        return [batch]

    def obstacles_to_resuming(self, model: keras.Model) -> Iterator[str]:
        """What keeps a resumed run from being exact, in the step that the model has just taken."""
        return iter(())

    def tracing_with_seed(self, seed: int | None) -> AbstractContextManager[int]:
        """A scope in which traced functions draw from `seed`, or else from the global seed or a new one."""
        raise NotImplementedError
