"""Batch normalization's statistics, for weights that they were not gathered at."""

import contextlib
import functools
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import keras
import numpy as np
from keras import ops

from keras_optx.backends import Tensor, backend, keras_internals
from keras_optx.settings import roles
from keras_optx.state import blocks, buffers

Report = Callable[[Tensor], None]


def update_batch_norm(model: keras.Model, x: Any, batch_size: int | None = None, steps: int | None = None) -> None:
    """Gives each batch normalization the mean, over the batches of `x`, of their means and their variances.

    Call it after the weights have been replaced by their average. The rest of the model runs as in `predict`, so
    without dropout, and nothing else changes. Frozen layers keep their statistics.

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
    by_layer = _statistics(model, norms, lambda: model.predict(x, batch_size, verbose=0, steps=steps))
    is_finite = np.all([np.isfinite(own).reshape(len(own), -1).all(1) for own in by_layer.values()], 0)
    if not np.any(is_finite):
        raise ValueError("No batch of `x` gave finite statistics, so the model is as it was.")
    if not is_finite.all():
        warnings.warn(f"{sum(~is_finite)} batches of `x` gave no finite statistics, and are left out.", stacklevel=2)
    for key, own in by_layer.items():
        norms[int(key)].assign(own[is_finite].mean(0, "float64"))


class _Layer:
    """One of Keras's."""

    def __init__(self, norm: keras.Layer) -> None:
        self._norm, self._moving = norm, [norm.moving_mean, norm.moving_variance]

    def assign(self, statistics: np.ndarray) -> None:
        for variable, value in zip(self._moving, statistics, strict=True):
            blocks.assign(variable, value)

    def measure(self, stack: contextlib.ExitStack, report: Report) -> None:
        """Until the stack is closed, each call reports the mean and the variance of its batch."""
        norm, call = self._norm, self._norm.call

        def measuring(*args: Any, **kwargs: Any) -> Tensor:
            for variable in self._moving:
                variable.assign(ops.zeros(variable.shape, variable.dtype))
            result = call(*args[:1], **kwargs | {"training": True})
            report(ops.stack([ops.convert_to_tensor(v) * 1 for v in self._moving]))
            return result

        for variable in norm.non_trainable_variables:
            stack.callback(blocks.assign, variable, backend.to_numpy(variable))
        stack.enter_context(mock.patch.dict(vars(norm), call=measuring, momentum=0.0))


class _Module:
    """The same for one of PyTorch's, whose momentum is the weight of the new batch."""

    def __init__(self, norm: Any) -> None:
        self._norm, self._moving = norm, [norm.running_mean, norm.running_var]

    def assign(self, statistics: np.ndarray) -> None:
        for buffer, value in zip(self._moving, statistics, strict=True):
            backend.fill_buffer(buffer, value)

    def measure(self, stack: contextlib.ExitStack, report: Report) -> None:
        norm, forward = self._norm, self._norm.forward

        def measuring(*args: Any, **kwargs: Any) -> Tensor:
            norm.reset_running_stats()
            with mock.patch.dict(vars(norm), training=True):
                result = forward(*args, **kwargs)
            report(ops.stack(self._moving))
            return result

        stack.enter_context(mock.patch.dict(vars(norm), forward=measuring, momentum=1.0))


def _statistics(model: keras.Model, norms: list[_Layer | _Module], predict: Callable[[], Any]) -> dict[str, np.ndarray]:
    """By the layer's position, as `[batch, mean or variance, ...]`.

    The model's own `predict` takes any kind of data, and may prepare it. So for a while it returns these.
    """
    calls: dict[str, list[Tensor]] = {}

    def note(key: str, statistics: Tensor) -> None:
        calls.setdefault(key, []).append(statistics)

    def reporting(call: Callable[..., Any], *args: Any, **kwargs: Any) -> dict[str, Tensor]:
        calls.clear()
        call(*args, **kwargs)
        return {key: ops.mean(ops.stack(own), 0, keepdims=True) for key, own in calls.items()}

    with contextlib.ExitStack() as stack:
        stack.callback(buffers.restore, model, buffers.copied(model))
        for i, norm in enumerate(norms):
            norm.measure(stack, functools.partial(note, str(i)))
        stack.callback(keras_internals.attach_state, model)
        report = functools.partial(reporting, model.call)
        stack.enter_context(mock.patch.dict(vars(model), call=report, predict_function=None))
        return predict()
