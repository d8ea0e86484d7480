"""Brings `fit` to a saved position in its data. Keras cannot set one, so a resumed run reads its way there."""

import contextlib
import enum
import functools
import itertools
import math
import warnings
from collections.abc import Callable, Iterator
from typing import Any

import keras

from keras_optx.data.data_sources import DataSource, source_of
from keras_optx.engine import training
from keras_optx.interface import backend
from keras_optx.interface.keras_internals import FOR_RESUMING
from keras_optx.interface.overriding import overriding


class Moment(enum.StrEnum):
    """A point in an epoch at which the data may draw random numbers, after other code has run."""

    START = "start"  # After the callbacks have begun the epoch.
    FIRST_BATCH = "first batch"
    END = "end"  # After the callbacks have ended the last batch.
    VALIDATION = "validation"


Extent = tuple[int, int]  # The batches of an epoch, and how many of them made a call of the train function.
Reach = Callable[[Moment], None]
_Step = tuple[Any, ...]  # One call of the train function: the numbers of its batches, and then their iterator.


def batches_done(batch: int, model: keras.Model) -> int:
    """Of several batches that run in one call, an older Keras reports the first, and a newer one the last."""
    return (batch // model.steps_per_execution + 1) * model.steps_per_execution


class Reader:
    """Reads Keras's iterator over epochs as `fit` or `evaluate` would, without running the model."""

    def __init__(self, epochs: Any, model: keras.Model, scope: contextlib.ExitStack) -> None:
        self._epochs, self._model, self._scope = epochs, model, scope
        self._uses_tf_data = hasattr(epochs, "_distributed_dataset")
        self.source: DataSource = source_of(epochs.data_adapter, is_prefetched=self._uses_tf_data)
        self.source.shield_workers(scope)
        scope.callback(self._let_go)
        if self.source.end_leaves_a_trace and epochs.data_adapter.num_batches:
            begin_pass = functools.partial(self._after_the_end, epochs._get_iterator)
            scope.enter_context(overriding(epochs, _get_iterator=begin_pass))
        self.was_idle = False  # Whether the last call of the train function was one that had no batch to train on.
        self._is_within_pass = False
        self._last_read: list[Any] = []  # For `rehearse`.
        self._is_joined = backend.trainer.joins_batches(epochs)
        # A `fit` that collects a call's batches one by one meets the end of the data within a short last call.
        self._short_call_ends_epoch = backend.trainer.reads_batches_itself and not self._is_joined

    def _let_go(self) -> None:
        """Ends the data's workers when `fit` ends. Each would otherwise stall the garbage collector for seconds."""
        self._epochs._current_iterator = self._epochs._epoch_iterator = None
        del self._epochs, self._last_read, self.source

    def _after_the_end(self, begin_pass: Callable[[], Any]) -> Any:
        """Begins a pass once the last has reached its end. Keras leaves that to a race with a prefetching thread."""
        epochs = self._epochs
        if epochs._current_iterator is not None and epochs._steps_seen >= epochs.data_adapter.num_batches:
            next(epochs._current_iterator, None)
        return begin_pass()

    @property
    def batches_per_epoch(self) -> int | None:
        """For data of unknown length, this is Keras's estimate from the first epoch, which may be too high."""
        return self._epochs.num_batches

    @property
    def declared_batches_per_epoch(self) -> int | None:
        return self._epochs.steps_per_epoch or self._epochs.data_adapter.num_batches

    @property
    def is_reading_ahead(self) -> bool:
        """Whether another thread may be reading batches at this moment."""
        return self._is_within_pass and self.source.is_read_by_a_thread

    def obstacles(self, has_drawn_from_numpy: bool) -> Iterator[str]:
        """Why a second start of the script would not get the same batches, each with its cure."""
        yield from self.source.obstacles(has_drawn_from_numpy)
        splits_passes = self._epochs.steps_per_epoch not in (None, self._epochs.data_adapter.num_batches)
        if splits_passes and self.source.is_read_by_a_thread and self.source.changes_between_epochs:
            yield "A thread reads the `PyDataset` while its `on_epoch_end` changes it. Leave out `steps_per_epoch`."

    def build_model(self) -> None:
        """Builds the model and its metrics where Keras would wait for the first step. No batch is used up."""
        if self._uses_tf_data:
            with contextlib.suppress(RuntimeError, ValueError):  # A model with a step of its own may have no `call`.
                self._model._symbolic_build(data_batch=self._epochs._distributed_dataset.element_spec)

    def fix_order(self, seed: int | None) -> int | None:
        """Returns the seed that gives the same order again, if that takes one.

        Before 3.16, Keras shuffles arrays on TensorFlow with its global seed, and there may be none.
        """
        epochs, adapter = self._epochs, self._epochs.data_adapter
        counts_epochs = hasattr(adapter, "_epoch")  # Such an adapter seeds its shuffle by that count.
        if not self._uses_tf_data or not getattr(adapter, "_shuffle", False) or counts_epochs:
            return None
        epochs._distributed_dataset = None  # It holds a copy of the arrays.
        with backend.trainer.tracing_with_seed(seed) as seed:
            dataset = adapter.get_tf_dataset()
        epochs._distributed_dataset = epochs._distribute_strategy.experimental_distribute_dataset(dataset)
        return seed

    def pass_validation(self) -> None:
        self._epochs.reset()
        self._pass_epoch(self.declared_batches_per_epoch or 0, lambda moment: None, is_last=True, is_end_known=False)

    def pass_epoch(self, extent: Extent | None, reach: Reach, is_last: bool) -> None:
        """Goes through a finished epoch. A file of 0.2.0 does not have its `extent`."""
        epochs = self._epochs
        length, size = extent or (self.declared_batches_per_epoch or 0, epochs.steps_per_execution)
        size = epochs.steps_per_execution if backend.trainer.is_stateless else size  # Its data may join the batches.
        # A short last call may run the data's `on_epoch_end` straight after reading, before `Moment.END`.
        has_short_call = self._short_call_ends_epoch and (epochs.num_batches or 0) % size
        with overriding(epochs, steps_per_execution=size):
            self._pass_epoch(length, reach, is_last, is_end_known=extent is not None and not has_short_call)

    def _pass_epoch(self, length: int, reach: Reach, is_last: bool, is_end_known: bool) -> None:
        """Reads the first call's batches, and the others only if reading leaves a trace in the data."""
        epochs, size = self._epochs, self._epochs.steps_per_execution
        left_over, has_skipped = list(self.source.left_over), False
        may_skip = length > size and not epochs.steps_per_epoch and not (is_last and left_over)
        for call, step in enumerate(self._begin_epoch(reach), 1):
            is_probe = may_skip and call == 1 and step[-1] is epochs._current_iterator
            before = self.source.fingerprint(is_end_known) if is_probe else None
            if not self._read(step[-1]):
                break
            if before is not None and before == self.source.fingerprint(is_end_known):
                # Keras still has to count through the epoch, since the count decides how it ends.
                unread = min(length, epochs.data_adapter.num_batches or length) - size
                epochs._current_iterator = iter(range(math.ceil(unread / size) if self._is_joined else unread))
                self._is_within_pass, has_skipped = False, True
            if 0 < length <= call * size:
                reach(Moment.END)
        if has_skipped:
            self.source.left_over.clear()
            self.source.left_over.extend(left_over)
        self.end_epoch()

    def end_epoch(self) -> None:
        """Notes that an epoch is over. With `steps_per_epoch`, the pass over the data may go on."""
        epochs = self._epochs
        if not (epochs.steps_per_epoch and epochs._steps_seen) or epochs._current_iterator is None:
            self._is_within_pass = False

    def pass_batches(self, count: int, reach: Reach, logs: dict[str, Any]) -> None:
        """Skips the first `count` batches of the epoch that is beginning. `logs` are the last skipped batch's."""
        epochs, size = self._epochs, self._epochs.steps_per_execution
        steps = self._begin_epoch(reach)
        read: list[Any] = []
        for step in itertools.islice(steps, math.ceil(count / size)):
            if not (read := self._read(step[-1])):
                steps = iter(())
                break
            self._offer_to_sample(read[0])
        if read and count % size and (rest := self._without_first(count % size, read)):
            steps = itertools.chain(self._short_call(step, rest), steps)
        # The data may turn out to have no more batches, and then Keras would have no logs for the epoch.
        if backend.trainer.is_stateless:
            steps = self._with_a_call(steps, step, logs)
        else:
            self._replace_once(self._model, "_get_metrics_result_or_logs", lambda original, own: original(own or logs))
        self._replace_once(epochs, "_enumerate_iterator", lambda original: steps)

    def _offer_to_sample(self, item: Any) -> None:
        """Has `fit` keep the skipped batches that it would have kept in training."""
        if (fit := training.fit_of(self._model)) and fit.sample and fit.sample.wants_next():
            batch = item[0] if self._is_joined and backend.trainer.reads_batches_itself else fit.first_batch_in(item)
            fit.sample.batches.append(backend.trainer.of_each_replica(self._model, batch)[0])

    def rehearse(self) -> bool:
        """Takes a training step if that is needed for the next one to be exact, and returns whether it has.

        After its first step, `DistributedDataParallel` rearranges the gradients in its buckets. Among three or more
        processes, an element's place there decides in which order its terms are added.
        """
        if not self._last_read or backend.placement.process()[1] < 3:
            return False
        self._model.train()
        self._model.train_function(self._last_read[:1])
        return True

    def _begin_epoch(self, reach: Reach) -> Iterator[_Step]:
        reach(Moment.START)
        for step in self._epochs._enumerate_iterator():
            if step[0] == 0:
                if not backend.trainer.reads_batches_itself:  # Otherwise no callback runs between start and read.
                    reach(Moment.FIRST_BATCH)
                self._is_within_pass = True
            yield step

    def _read(self, batches: Iterator[Any]) -> list[Any]:
        """The batches of one call of the train function. Keras may have joined them into one item."""
        epochs = self._epochs
        wanted = 1 if self._is_joined else epochs.steps_per_execution
        read = list(itertools.islice(batches, wanted))
        if not read or (len(read) < wanted and self._short_call_ends_epoch):
            # The run that is being resumed has already warned if its data ran out.
            with warnings.catch_warnings(action="ignore", category=UserWarning), epochs.catch_stop_iteration():
                raise StopIteration
        if read and self._is_within_pass and getattr(self._model, "ddp_model", None) is not None:
            self._last_read = read
        return read

    def _without_first(self, count: int, read: list[Any]) -> list[Any]:
        if not self._is_joined:
            return read[count:]
        (stack,) = read
        if backend.trainer.reads_batches_itself or type(stack).__name__ == "PartialBatchList":  # A list of batches.
            return [type(stack)(stack[count:])] if len(stack) > count else []
        rest = keras.tree.map_structure(lambda x: x if x is None else x[count:], stack)
        return [rest] if len(next(x for x in keras.tree.flatten(rest) if x is not None)) else []

    def _short_call(self, step: _Step, batches: list[Any]) -> Iterator[_Step]:
        """The rest of a call that the saved run, with another `steps_per_execution`, had partly done."""
        with overriding(self._epochs, steps_per_execution=len(batches)):  # PyTorch's iterator takes that many.
            yield (*step[:-1], iter(batches))

    def _with_a_call(self, steps: Iterator[_Step], last: _Step, logs: dict[str, Any]) -> Iterator[_Step]:
        """Gives `steps`, after an idle call if they have no batch, since a stateless `fit` fails without a call."""

        def train_or_idle(train: Callable[..., Any], state: Any, batches: Iterator[Any]) -> Any:
            try:
                return train(state, batches)
            except StopIteration:
                self.was_idle = True
                return logs, state

        first = next(steps, None)
        self._replace_once(self._model, "train_function", train_or_idle)
        *numbers, batches = first or (*last[:-1], iter(()))
        # A `fit` that reads the batches itself makes a call only once it has a list of them, so an empty one follows.
        yield (*numbers, itertools.chain(batches, [[]]) if backend.trainer.reads_batches_itself else batches)
        was_idle, self.was_idle = self.was_idle, False
        if first and was_idle:
            yield first  # So that Keras, too, sees the data run out.
        yield from steps

    def _replace_once(self, owner: Any, name: str, wrapper: Callable[..., Any]) -> None:
        """Has the next call of a method of `owner` go to `wrapper`, with the method as its first argument."""
        original, undo = getattr(owner, name), self._scope.enter_context(contextlib.ExitStack())

        def once(*arguments: Any) -> Any:
            undo.close()
            return wrapper(original, *arguments)

        undo.enter_context(overriding(owner, **{name: once}))


class FitData:
    """The readers of the training data and the validation data of one `fit`."""

    training: Reader

    def __init__(self, model: keras.Model, scope: contextlib.ExitStack) -> None:
        FOR_RESUMING.require()
        self._model, self._scope = model, scope
        self._has_validation = False
        self.before_validation: Callable[[int], None] = lambda epoch: None
        self.on_validation_data: Callable[[Reader], None] = lambda reader: None
        self._should_eval = model._should_eval
        scope.enter_context(overriding(model, _should_eval=self._note_validation))

    def note(self, iterator: Any) -> None:
        """Takes one of Keras's iterators over epochs, before Keras reads from it."""
        if not hasattr(self, "training"):
            self.training = Reader(iterator, self._model, self._scope)
        elif iterator is self._model._eval_epoch_iterator and not self._has_validation:
            self._has_validation = True
            self.on_validation_data(Reader(iterator, self._model, self._scope))

    def _note_validation(self, epoch: int, validation_freq: Any) -> bool:
        if is_due := self._should_eval(epoch, validation_freq):
            self.before_validation(epoch)
        return is_due
