"""`release_gradients`: steps the variables during PyTorch's backward pass, and frees their gradients.

The gradients queue up until they are worth a call. `apply` then ends the step, which is counted once. Other code
between `backward` and `apply` could change the gradients, or read the weights. So gradients are released only where it
is known that there is none: in Keras's own `train_step`, and in `minimize`.
"""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras

from keras_optx.engine import averaging, gradients
from keras_optx.engine.exclusive import exclusive, uninterrupted
from keras_optx.engine.stepper import Gathered, Stepper
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.ir.slots import WEIGHT
from keras_optx.lowering import turns
from keras_optx.state.entry import Entry
from keras_optx.step import order
from keras_optx.step.plan import Action
from keras_optx.step.tallies import Update

_MOST_PARTS = 10  # Each costs the host up to a millisecond, since the backward pass has emptied its caches.


@dataclasses.dataclass
class _Step:
    """A step that has begun."""

    schedules: list[Tensor] | None = None  # The schedules' values, which the first part evaluates.
    queue: dict[Entry, Any] = dataclasses.field(default_factory=dict)
    queued_bytes: int = 0
    moved: set[Entry] = dataclasses.field(default_factory=set)
    parts: int = 0
    updates: list[Update] = dataclasses.field(default_factory=list)


class Release:
    """Takes an optimizer's steps in parts, while the backward pass is still running."""

    def __init__(self, stepper: Stepper) -> None:
        self._stepper, self.engine = stepper, stepper.engine
        self._entries: tuple[Entry, ...] = ()  # Those of the last step that was released.
        self._sizes: list[int] = []
        self._bytes_per_part = 0
        self._checked_revision: int | None = None
        self._step: _Step | None = None

    @property
    def is_on(self) -> bool:
        return self.engine.settings["release_gradients"] and backend.gradients.are_handed_over

    @property
    def has_begun(self) -> bool:
        return self._step is not None

    def check(self, entries: Sequence[Entry], accumulates: bool = False, is_scaled: bool = False) -> None:
        """Refuses `release_gradients` beside any option that needs all of the gradients at once."""
        engine = self.engine
        if not engine.settings["release_gradients"]:
            return
        obstacle = order.of_situation(is_scaled or engine.is_scaled)
        if accumulates or engine.settings["manual_accumulation"]:
            obstacle = order.MANUAL_ACCUMULATION
        if not obstacle and (self._checked_revision != engine.revision or entries != self._entries):
            obstacle = engine.formulas.obstacle_to_parts(map(engine.roster.variant, entries))
        if obstacle:
            raise ValueError(
                "`release_gradients=True` steps each variable before the other gradients exist, but "
                f"{obstacle.reason}. {obstacle.cure}, or leave out `release_gradients`."
            )

    @contextlib.contextmanager
    def in_train_step(self, model: keras.Model) -> Iterator[None]:
        """A scope for the model to train on one batch."""
        optimizer, scale_loss = model.optimizer, model.optimizer.scale_loss
        self.check((), is_scaled=isinstance(optimizer, keras.optimizers.LossScaleOptimizer))
        if not keras_internals.has_stock_train_step(model) or (model.jit_compile and not model.run_eagerly):
            yield
            return

        def before_backward(loss: Tensor) -> Tensor:
            """Keras scales the loss just before its backward pass. Any earlier pass is the model's own affair."""
            handover.expect_backward(loss)
            return scale_loss(loss)

        with self._stepping(model.trainable_weights) as handover, overriding(optimizer, scale_loss=before_backward):
            yield

    def minimize(self, optimizer: Any, loss_fn: Callable[[], Tensor], variables: Sequence[Variable]) -> Tensor:
        if not all(map(self.engine.store.find, variables)):
            optimizer.build(variables)
        with self._stepping(variables) as handover:
            loss = handover.differentiate(loss_fn, optimizer.scale_loss)
            optimizer.apply(_left_on(variables), variables)
        return loss

    def step(self) -> None:
        """Applies the gradients that a backward pass has left in `.grad`."""
        entries = tuple(self.engine.store.listed())
        if all(gradient is None for gradient in _left_on([entry.variable for entry in entries])):
            raise RuntimeError(
                "With `release_gradients=True`, `step` applies the gradients in `.grad`, and there are none. Call "
                "`optimizer.build(variables)` once, and `loss.backward()` before each `step`."
            )
        averaging.check_may_step(self.engine)
        self.apply(entries, _left_on([entry.variable for entry in entries]))

    @exclusive
    def apply(self, entries: tuple[Entry, ...], given: Sequence[Any]) -> None:
        """Ends the step that the backward pass has begun, or else takes an ordinary one. Either frees `.grad`."""
        gradients.check_count(given, entries)
        self.check(entries)
        if self._step is not None:
            self._finish(self._step, entries, given)
        else:
            self.engine.warn_once(
                "release_gradients",
                "Argument `release_gradients` has no effect on this step, which holds all of its gradients. They are "
                "freed early only by `optimizer.minimize(loss_fn, variables)`, and by Keras's own `train_step` "
                "without `jit_compile=True`.",
            )
            self._stepper.gather(Action.APPLY, entries, given, self._stepper.run)
        backend.gradients.drop([entry.variable for entry in entries])

    @contextlib.contextmanager
    def _stepping(self, variables: Sequence[Variable]) -> Iterator[Any]:
        """A scope for the forward pass, the backward pass and `apply`. It gives the backend's handover."""
        engine = self.engine
        averaging.check_may_step(engine)
        self.check(entries := tuple(filter(None, map(engine.store.find, variables))))
        if entries != self._entries:
            self._entries, self._sizes = entries, [WEIGHT.bytes_for(entry.shape, entry.dtype) for entry in entries]
        self._checked_revision = engine.revision
        self._bytes_per_part = max(turns.BYTES_PER_PART, sum(self._sizes) // _MOST_PARTS)
        self._step = step = _Step()
        is_one_part = sum(self._sizes) <= self._bytes_per_part
        # If the weights hold their average, the first part would restore all of them during the backward pass.
        puts_weights_back = any(entry.is_listed for entry in engine.store.at_average)
        take = None if is_one_part or puts_weights_back else functools.partial(self._take, step)
        with uninterrupted():
            try:
                with backend.gradients.handing_over([entry.variable for entry in entries], take) as handover:
                    yield handover
            finally:
                self._close()

    @exclusive
    def _take(self, step: _Step, position: int, gradient: Any) -> None:
        step.queue[self._entries[position]] = gradient
        step.queued_bytes += self._sizes[position]
        if step.queued_bytes >= self._bytes_per_part:
            self._run_queue(step)

    @backend.tracing.untraced
    def _run_queue(self, step: _Step) -> None:
        def run(gathered: Gathered) -> None:
            if step.schedules is None:
                step.schedules = self._stepper.scheduled()
            step.updates += self._stepper.run_part(gathered, step.schedules)
            step.moved.update(gathered.entries)
            step.parts += 1

        queue, step.queue, step.queued_bytes = step.queue, {}, 0
        if entries := tuple(sorted(queue, key=lambda entry: entry.index)):
            self._stepper.gather(Action.APPLY, entries, [queue[entry] for entry in entries], run)

    def _finish(self, step: _Step, entries: tuple[Entry, ...], given: Sequence[Any]) -> None:
        try:
            step.queue |= {entry: g for entry, g in zip(entries, given, strict=True) if g is not None}
            if not step.queue and not step.moved:  # The ordinary step refuses that.
                return self._stepper.gather(Action.APPLY, entries, given, self._stepper.run)
            self._run_queue(step)
            gradients.warn_of_absent([entry for entry in entries if entry not in step.moved])
        finally:
            self._close()

    @backend.tracing.untraced
    def _close(self) -> None:
        """A step that has moved any variable counts, even if it was cut short."""
        step, self._step = self._step, None
        if step is not None and step.parts:
            self._stepper.end_parts(step.updates, step.parts, step.moved, step.schedules or [])


def _left_on(variables: Sequence[Variable]) -> list[Any]:
    return [x.grad for x in keras_internals.tensors_of(variables)]
