"""Batch normalization's statistics, for weights that they were not gathered at."""

import contextlib
import functools
import math
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
from keras import ops

from keras_optx.interface import Tensor, backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.settings import roles
from keras_optx.state import blocks, buffers

# A `Report` takes a batch's mean and biased variance, and the number of values behind each of their elements.
Report = Callable[[Tensor, Tensor, Tensor], None]


def update_batch_norm(model: keras.Model, x: Any, batch_size: int | None = None, steps: int | None = None) -> None:
    """Gives each batch normalization the mean, over the batches of `x`, of their means and their variances.

    Call it after the weights have been replaced by their average. Batches count by their size. The rest of the model
    runs as in `predict`, so without dropout, and nothing else changes. Frozen layers keep their statistics.

    Args:
        model: A built model.
        x, batch_size, steps: As for `predict`. Take the training data, shuffled, in batches of the same size.
    """
    if not isinstance(model, keras.Model) or not model.built:
        raise ValueError(f"Argument `model` must be a Keras model that is built. Received: model={model!r}")
    norms = [(_Layer if isinstance(n, keras.Layer) else _Module)(n) for n in roles.trained_batch_norms(model)]
    if not norms:
        return warnings.warn(
            "`update_batch_norm` has no effect: the model trains no batch normalization.", stacklevel=2
        )
    batches = _measure(model, norms, lambda: model.predict(x, batch_size, verbose=0, steps=steps))
    finite = [batch for batch in batches if all(np.isfinite(own).all() for own in batch.values())]
    if not any(finite):
        raise ValueError("No batch of `x` gave finite statistics, so the model is as it was.")
    if left_out := len(batches) - len(finite):
        warnings.warn(f"{left_out} batches of `x` gave no finite statistics, and are left out.", stacklevel=2)
    for position, norm in enumerate(norms):
        if own := [batch[position] for batch in finite if position in batch]:
            norm.assign(*_pooled(np.array(own, "float64")))


def _pooled(batches: np.ndarray) -> tuple[np.ndarray, np.ndarray, float]:
    """Pools each batch's mean, variance and size into one mean, one variance, and the size of a full batch."""
    means, variances, sizes = batches.swapaxes(0, 1)
    mean, full = np.average(means, 0, sizes), sizes.max()
    # A short batch shows too little of the spread, and a single example none. Its distance from the mean has the rest.
    variance = np.average(variances + (1 - sizes / full) * (means - mean) ** 2, 0, sizes)
    return mean, variance, full


class _Layer:
    """Measures and sets the statistics of a Keras `BatchNormalization` layer."""

    def __init__(self, norm: keras.Layer) -> None:
        self._norm, self._moving = norm, [norm.moving_mean, norm.moving_variance]

    def assign(self, mean: np.ndarray, variance: np.ndarray, size: float) -> None:
        for variable, value in zip(self._moving, (mean, variance), strict=True):
            blocks.assign(variable, value)

    @contextlib.contextmanager
    def measuring(self, report: Report) -> Iterator[None]:
        """A scope in which each call normalizes by its own batch, and reports that batch's statistics."""
        norm, call = self._norm, self._norm.call

        def measuring(inputs: Tensor, *args: Any, **kwargs: Any) -> Tensor:
            for variable in self._moving:
                variable.assign(ops.zeros(variable.shape, variable.dtype))
            result = call(inputs, **kwargs | {"training": True})
            mask, channels = kwargs.get("mask"), norm.moving_mean.shape[0]
            size = ops.size(inputs) // channels if mask is None else ops.count_nonzero(mask)
            mean, variance = (ops.convert_to_tensor(variable) * 1 for variable in self._moving)
            report(mean, variance, size)
            return result

        with contextlib.ExitStack() as stack:
            for variable in norm.non_trainable_variables:
                stack.callback(blocks.assign, variable, backend.to_numpy(variable))
            stack.enter_context(overriding(norm, call=measuring, momentum=0.0))
            yield


class _Module:
    """Measures and sets the statistics of one of PyTorch's batch normalizations, which keep the unbiased variance."""

    def __init__(self, norm: Any) -> None:
        self._norm = norm

    def assign(self, mean: np.ndarray, variance: np.ndarray, size: float) -> None:
        backend.modules.fill_buffer(self._norm.running_mean, mean)
        backend.modules.fill_buffer(self._norm.running_var, variance * size / max(size - 1, 1))

    def measuring(self, report: Report) -> contextlib.AbstractContextManager[None]:
        """A scope in which each call normalizes by its own batch, and reports that batch's statistics."""
        norm, forward = self._norm, self._norm.forward

        def measuring(inputs: Tensor) -> Tensor:
            size = math.prod(inputs.shape) // norm.num_features
            norm.reset_running_stats()
            with overriding(norm, training=True):  # PyTorch refuses a single value, and two copies have its statistics.
                result = forward(inputs) if size > 1 else forward(backend.concatenate([inputs, inputs]))[:1]
            report(norm.running_mean * 1, norm.running_var * (1 - 1 / size), size)
            return result

        return overriding(norm, forward=measuring, momentum=1.0)


def _measure(
    model: keras.Model, norms: Sequence[_Layer | _Module], predict: Callable[[], Any]
) -> list[dict[int, np.ndarray]]:
    """Returns each batch's statistics by the layer's position, as arrays of `[mean or variance or size, channel]`.

    The model's own `predict` takes any kind of data, and may prepare it. So its step returns the statistics beside
    the predictions, and they are taken out again before `predict` sees them.
    """
    calls: dict[str, list[Tensor]] = {}
    batches: list[dict[int, np.ndarray]] = []

    def note(position: int, mean: Tensor, variance: Tensor, size: Tensor) -> None:
        dtype = keras.backend.result_type(mean.dtype, "float32")  # A size may be too large for float16.
        parts = [ops.broadcast_to(ops.cast(part, dtype), mean.shape) for part in (mean, variance, size)]
        calls.setdefault(str(position), []).append(ops.stack(parts))

    def with_statistics(predictions: Any) -> Any:
        statistics = {key: ops.mean(ops.stack(own), 0, keepdims=True) for key, own in calls.items()}
        calls.clear()
        return predictions, statistics

    def without_statistics(outputs: Any) -> Any:
        predictions, statistics = outputs
        by_layer = {int(key): backend.on_host(own) for key, own in statistics.items()}
        batches.extend(dict(zip(by_layer, batch, strict=True)) for batch in zip(*by_layer.values(), strict=True))
        return keras.tree.map_structure(lambda x: x if x is None else x[:1], predictions)  # `predict` would keep all.

    with contextlib.ExitStack() as stack:
        stack.callback(buffers.restore, model, buffers.copied(model))
        for position, norm in enumerate(norms):
            stack.enter_context(norm.measuring(functools.partial(note, position)))
        stack.callback(keras_internals.attach_state, model)
        step = _changing_outputs(model.predict_step, with_statistics)
        stack.enter_context(overriding(model, predict_step=step))
        stack.callback(setattr, model, "predict_function", model.predict_function)
        model.predict_function = None
        model.make_predict_function()
        model.predict_function = _changing_outputs(model.predict_function, without_statistics)
        predict()
    return batches


def _changing_outputs(function: Callable[..., Any], change: Callable[[Any], Any]) -> Callable[..., Any]:
    """Wraps a step so that `change` maps its outputs. A stateless step also returns state, which stays as it is."""

    def changed(*args: Any) -> Any:
        result = function(*args)
        return (change(result[0]), *result[1:]) if backend.trainer.is_stateless else change(result)

    return changed
