"""Which model is training, and in which `fit`. Keras tells an optimizer neither, so our wrappers say it here.

The context belongs to one thread. Code that may run in another, as TensorFlow's replicas do, finds the model and the
`Fit` through its optimizer's `ModelLink`.
"""

import contextlib
import contextvars
import dataclasses
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

import keras

from keras_optx.interface import backend

if TYPE_CHECKING:
    from keras_optx.engine.engine import Engine


@dataclasses.dataclass(eq=False)
class BatchSample:
    """Keeps a few of an epoch's batches as they go by, so that nothing has to read the data a second time.

    Attributes:
        every: The calls of the train function from one kept batch to the next.
        is_needed: Whether to keep any. It is asked at the first call, when the callbacks have begun the epoch.
    """

    count: int
    every: int
    is_needed: Callable[[], bool]
    batches: list[Any] = dataclasses.field(default_factory=list)
    _calls: int = 0

    def wants_next(self) -> bool:
        """Counts a call of the train function, and says whether its first batch is to be kept."""
        call, self._calls = self._calls, self._calls + 1
        if call == 0 and not self.is_needed():
            self.count = 0
        return len(self.batches) < self.count and call % self.every == 0


@dataclasses.dataclass(eq=False)
class Fit:
    """One call of `model.fit`.

    Attributes:
        engines: Those of our optimizers that the model was compiled with, or that a callback names.
        epochs, initial_epoch: As `fit` was given them.
        callbacks: Those that `fit` was given. Ours may add more, in `around`.
        showing_averages: The engines for which `UseAverage` decides at which weights the run ends.
        rollbacks: For each `Rollback` callback, the engine of its `optimizer`, or `None` if it has none.
        unfreezers: The `Unfreeze` callbacks of each optimizer.
        data_watchers: Functions that are given each of Keras's iterators over epochs, before Keras reads from it.
        sample: What keeps batches of the epoch under way, if anything does.
    """

    model: keras.Model
    engines: Sequence["Engine"]
    epochs: int
    initial_epoch: int
    callbacks: list[keras.callbacks.Callback]
    showing_averages: set["Engine"] = dataclasses.field(default_factory=set)
    rollbacks: list["Engine | None"] = dataclasses.field(default_factory=list)
    unfreezers: dict[keras.optimizers.Optimizer, list[Any]] = dataclasses.field(default_factory=dict)
    data_watchers: list[Callable[[Any], None]] = dataclasses.field(default_factory=list)
    sample: BatchSample | None = None
    _data: Any = dataclasses.field(default=None, init=False)  # Keras's iterator over the training data.

    @property
    def steps_per_epoch(self) -> int | None:
        """The number of batches in an epoch, if the data or `fit`'s argument tells it."""
        return None if self._data is None else self._data.steps_per_epoch or self._data.data_adapter.num_batches

    @property
    def end_epoch(self) -> int:
        """The epoch before which the run ends: `fit`'s `epochs`, within the limit of `keras.config.max_epochs`."""
        return min(self.epochs, keras.config.max_epochs() or self.epochs)

    def steps_from(self, epoch: int) -> int | None:
        """The number of batches from the start of that epoch to the end of the run, if it is known."""
        return None if (steps := self.steps_per_epoch) is None else max(self.end_epoch - epoch, 0) * steps

    def first_batch_in(self, item: Any) -> Any:
        """The first batch in an item that the train function is given. Keras may have stacked a call's batches."""
        if not backend.trainer.joins_batches(self._data) or backend.trainer.reads_batches_itself:
            return item
        is_a_list = type(item).__name__ == "PartialBatchList"
        return item[0] if is_a_list else keras.tree.map_structure(lambda x: x if x is None else x[0], item)

    def note_data(self, iterator: Any) -> None:
        """Takes one of Keras's iterators over epochs. The first has the training data."""
        if self._data is None:
            self._data = iterator
        for watcher in self.data_watchers:
            watcher(iterator)

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        """A scope in which this is the `fit` of the calling thread, and of its optimizers."""
        earlier = [engine.link.fit for engine in self.engines]
        token = current.set(self)
        try:
            for engine in self.engines:
                engine.link.fit = self
            yield
        finally:
            current.reset(token)
            for engine, fit in zip(self.engines, earlier, strict=True):
                engine.link.fit = fit
            self._data = None  # The data's workers are not to wait for the garbage collector.


@dataclasses.dataclass(eq=False)
class ModelStep:
    """A model's training step, as `fit` and `train_on_batch` run or trace it.

    Attributes:
        engines: Those of our optimizers that have stepped in it, wherever the model keeps them.
    """

    model: keras.Model
    engines: "weakref.WeakSet[Engine]" = dataclasses.field(default_factory=weakref.WeakSet)


current: contextvars.ContextVar[Fit | ModelStep | None] = contextvars.ContextVar("training", default=None)


def fit_of(model: keras.Model) -> Fit | None:
    """The model's `fit`, if this thread is running it and is between two steps."""
    return fit if isinstance(fit := current.get(), Fit) and fit.model is model else None


def model_step() -> ModelStep | None:
    """The training step that this thread is running or tracing."""
    return step if isinstance(step := current.get(), ModelStep) else None
