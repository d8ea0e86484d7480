"""Where `fit` is in its data, which Keras neither tells nor can set. So a resumed run goes through the same motions."""

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterator
from typing import Any
from unittest import mock

import keras

from keras_optx.backends import backend
from keras_optx.backends.keras_internals import FOR_RESUMING


def batches_done(batch: int, model: keras.Model) -> int:
    """Of several batches that run in one call, an older Keras reports the first, and a newer one the last."""
    return (batch // model.steps_per_execution + 1) * model.steps_per_execution


class TrainingData:
    def __init__(self, patches: contextlib.ExitStack) -> None:
        self.epochs: Any = None  # Keras's iterator.
        self._patches = patches  # One that outlived `fit` would keep the data and its workers alive.

    @property
    def batches_per_epoch(self) -> int | None:
        return self.epochs.num_batches

    @property
    def starts_anew(self) -> bool:
        """Whether the next epoch begins a pass over the data. With `steps_per_epoch`, one pass may take several."""
        return not self.has_iterator or not self.epochs._steps_seen

    @property
    def has_iterator(self) -> bool:
        """Whether the next epoch reads from one that Keras has already made."""
        return bool(self.epochs.steps_per_epoch) and self.epochs._current_iterator is not None

    @property
    def generators(self) -> list[Any]:
        """Those that a PyTorch `DataLoader` or its sampler was given."""
        loader = getattr(self.epochs.data_adapter, "_dataloader", None)
        samplers = getattr(loader, "sampler", None), getattr(getattr(loader, "batch_sampler", None), "sampler", None)
        given = (getattr(owner, "generator", None) for owner in (loader, *samplers))
        return list(dict.fromkeys(generator for generator in given if hasattr(generator, "initial_seed")))

    def before_each_iterator(self, action: Callable[[], None]) -> None:
        make = self.epochs._get_iterator

        def get_iterator() -> Any:
            action()
            return make()

        self._patches.enter_context(mock.patch.object(self.epochs, "_get_iterator", get_iterator))

    def build(self, model: keras.Model) -> None:
        """Builds it and its metrics where Keras would wait for the first step. No batch is used up."""
        if (dataset := getattr(self.epochs, "_distributed_dataset", None)) is not None:
            with contextlib.suppress(RuntimeError, ValueError):  # A model with a step of its own may have no `call`.
                model._symbolic_build(data_batch=dataset.element_spec)

    def fix_order(self, seed: int | None) -> int | None:
        """Returns the seed that gives the same order again, if that takes one.

        Before 3.16, Keras shuffles arrays on TensorFlow with its global seed, and there may be none.
        """
        epochs, adapter = self.epochs, self.epochs.data_adapter
        counts_epochs = hasattr(adapter, "_epoch")  # And then shuffles by that count.
        if not hasattr(epochs, "_distributed_dataset") or not getattr(adapter, "_shuffle", False) or counts_epochs:
            return None
        epochs._distributed_dataset = None  # It holds a copy of the arrays.
        with backend.tracing_with_seed(seed) as seed:
            dataset = adapter.get_tf_dataset()
        epochs._distributed_dataset = epochs._distribute_strategy.experimental_distribute_dataset(dataset)
        return seed

    def pass_epochs(self, count: int) -> None:
        """An epoch that starts the data anew is only begun, since that is when its order is drawn."""
        epochs = self.epochs
        for _ in range(count):
            is_read = bool(epochs.steps_per_epoch) or epochs.num_batches is None
            with _quietly(epochs):
                for step, (*_, batches) in enumerate(epochs._enumerate_iterator()):
                    if is_read or step == 0:
                        self._draw(batches)

    def pass_batches(self, count: int, then: Callable[[], None]) -> bool:
        """Has the next epoch start after that many. Returns whether it has any more, and may read one after `then`."""
        epochs, rest = self.epochs, None
        steps = epochs._enumerate_iterator()
        with _quietly(epochs):
            for *_, batches in itertools.islice(steps, -(-count // epochs.steps_per_execution)):
                self._draw(batches)
            then()
            rest = _unless_empty(steps) if keras.backend.backend() == "jax" else steps
        if rest is not None:
            epochs._enumerate_iterator = lambda: (vars(epochs).pop("_enumerate_iterator"), rest)[1]
        return rest is not None

    def _draw(self, batches: Iterator[Any]) -> None:
        """Those of one call of the step. On JAX, a newer Keras has stacked them."""
        parameters = inspect.signature(self.epochs.data_adapter.get_jax_iterator).parameters
        are_stacked = keras.backend.backend() == "jax" and "super_batch" in parameters
        next(batches)
        for _ in range(0 if are_stacked else self.epochs.steps_per_execution - 1):
            next(batches, None)


def _unless_empty(steps: Iterator[Any]) -> Iterator[Any]:
    """Raises `StopIteration` if it is, since `fit` on JAX fails on an epoch without a batch."""
    first = next(steps)
    batches = itertools.chain([next(first[-1])], first[-1])
    return ((*step[:-1], batches) for step in itertools.chain([first], steps))


@contextlib.contextmanager
def _quietly(epochs: Any) -> Iterator[None]:
    """The run that is being resumed has already warned if its data ran out."""
    with mock.patch.object(epochs, "_interrupted_warning"), epochs.catch_stop_iteration():
        yield


@contextlib.contextmanager
def of_next_fit() -> Iterator[TrainingData]:
    patches, cls = contextlib.ExitStack(), FOR_RESUMING.iterator
    data, original = TrainingData(patches), cls.__init__

    def create(iterator: Any, *args: Any, **kwargs: Any) -> None:
        original(iterator, *args, **kwargs)
        data.epochs, cls.__init__ = iterator, original

    cls.__init__ = create
    try:
        with patches:
            yield data
    finally:
        if cls.__init__ is create:
            cls.__init__ = original
