"""Keeps a bad batch out of what the forward pass writes."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np

from keras_optx.backends import Remote, Tensor, Variable, backend, keras_internals
from keras_optx.callbacks.base import Logs, OptimizerCallback, Place
from keras_optx.engine import health
from keras_optx.settings.roles import is_a_norm
from keras_optx.state import blocks, buffers


def _written_by(layer: keras.Layer) -> list[Variable]:
    """Its own numbers that no optimizer could train. Frozen weights are not among them."""
    own = keras_internals.never_trained(layer)
    return [v for v in own if keras.backend.is_float_dtype(v.dtype) and not isinstance(v, Remote)]


def warn_of_spoiled_statistics(model: keras.Model) -> None:
    """Other layers may keep an infinity on purpose, as in a mask."""

    def is_spoiled(value: np.ndarray, owner: object) -> bool:
        return bool(np.any(np.isnan(value) | (np.isinf(value) & is_a_norm(owner))))

    spoiled = [
        variable.path
        for layer in keras_internals.all_layers(model)
        for variable in _written_by(layer)
        if is_spoiled(backend.to_numpy(variable), layer)
    ]
    spoiled += [
        f"{type(module).__name__}.{name}"
        for (module, name), buffer in backend.named_buffers(model).items()
        if buffer.is_floating_point() and is_spoiled(backend.on_host(buffer.float()), module)
    ]
    if spoiled:
        warnings.warn(
            f"The forward pass has left values that are not finite in {health.listing(spoiled)}, so `evaluate` and "
            "`predict` will give NaN. Skipping a step does not undo that. Train with "
            "`keras_optx.callbacks.Rollback()`, or renew batch normalization's statistics with "
            "`keras_optx.update_batch_norm(model, x)`.",
            stacklevel=2,
        )


class _Kept(NamedTuple):
    """Copies on the device."""

    values: Sequence[Tensor]
    not_finite: int
    of_modules: buffers.Copies

    def has_spoiled(self, before: "_Kept") -> bool:
        return self.not_finite > before.not_finite or buffers.have_spoiled(self.of_modules, before.of_modules)


class Rollback(OptimizerCallback):
    """Undoes what a batch wrote in the forward pass, such as batch normalization's statistics, if any is not finite.

    A guard such as `SkipNonFinite` protects the trained weights, and this protects the others.

    Args:
        optimizer: If one is given, a batch whose step it has skipped is undone too, even if all is finite.

    Attributes:
        count: The number of batches that it has undone.
    """

    place = Place.FIRST

    def __init__(self, *, optimizer: Any = None) -> None:
        super().__init__(optimizer)
        self.count = 0
        self._variables: Sequence[Variable] = ()
        self._read: Callable[..., Any] | None = None
        self._kept: Any = None
        self._has_buffers = False
        self._skipped = 0

    def on_train_begin(self, logs: Logs = None) -> None:
        self._read = None

    def on_epoch_begin(self, epoch: int, logs: Logs = None) -> None:
        self._kept = None  # Other callbacks may yet load or reset them.

    def on_train_batch_begin(self, batch: int, logs: Logs = None) -> None:
        if self._kept is None:
            self._kept, self._skipped = self._now(), self._skipped_steps()

    def on_train_batch_end(self, batch: int, logs: Logs = None) -> None:
        if self._kept is None:  # The model has been built by this batch.
            self._kept = self._first_values()
        now, skipped_before, self._skipped = self._now(), self._skipped, self._skipped_steps()
        if now is None or not (self._skipped > skipped_before or now.has_spoiled(self._kept)):
            self._kept = now
            return
        self.count += 1
        for variable, value in zip(self._variables, self._kept.values, strict=True):
            blocks.assign(variable, backend.on_host(value))
        buffers.restore(self.model, self._kept.of_modules)

    def _first_values(self) -> _Kept | None:
        """Of those, it is known only for batch normalization."""
        if (now := self._now()) is None:
            return None
        starts = {
            id(getattr(layer, name)): getattr(layer, f"{name}_initializer")
            for layer in keras_internals.all_layers(self.model)
            for name in ("moving_mean", "moving_variance")
            if isinstance(layer, keras.layers.BatchNormalization) and layer.built
        }
        pairs = zip(self._variables, now.values, strict=True)
        values = [starts[id(v)](v.shape, v.dtype) if id(v) in starts else value for v, value in pairs]
        return _Kept(values, int(_not_finite(values)), {})

    def _now(self) -> _Kept | None:
        model = self.model  # On JAX, that brings back the variables.
        if self._read is None:
            layers = keras_internals.all_layers(model)
            self._variables = list({id(v): v for layer in layers for v in _written_by(layer)}.values())
            self._has_buffers = bool(backend.named_buffers(model))
            if not self._variables and not self._has_buffers:
                return None
            self._read = backend.traced(functools.partial(_copies, self._variables), self._variables)
        values, count = self._read()
        return _Kept(values, int(count), buffers.copied(model) if self._has_buffers else {})

    def _skipped_steps(self) -> int:
        return 0 if self.optimizer is None else self._engine.store.read_tallies()[1]


@backend.untraced
def _copies(variables: Sequence[Variable]) -> tuple[list[Tensor], Tensor]:
    values = [backend.read(variable) * 1 for variable in variables]
    return values, _not_finite(values)


def _not_finite(values: Sequence[Tensor]) -> Tensor:
    counts = [backend.sum(backend.cast(~backend.functions["isfinite"](x), "int32")) for x in values]
    return backend.sum(backend.stack(counts)) if counts else 0
