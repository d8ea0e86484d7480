"""Measures how far a step of Adam's moves the features of a pretrained model, on the batch that is about to train."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.engine.exclusive import uninterrupted
from keras_optx.interface import Rows, Tensor, Variable, backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.recommendation import forward
from keras_optx.settings import roles
from keras_optx.state import blocks

_CHANGE = 0.1  # Far above the rounding of half precision, and still in proportion to the step.
_LEEWAY, _MOST_TRIES = 2.0, 4
_LOSS_SCALE = 128.0  # Only the gradient's signs are used, and in float16 small elements would lose theirs.


class Probe:
    """Runs a model on one batch, and leaves its weights, its statistics and its seeds as they were.

    The *features* are the inputs of the model's head, or its outputs if it has none.

    Attributes:
        norms_on_batch: How many batch normalizations have used the batch's own statistics, once it has measured.
    """

    def __init__(self, model: keras.Model, variables: Sequence[Variable], batch: Any) -> None:
        self._model, self._variables, self._batch = model, list(variables), batch
        self._norms = roles.trained_batch_norms(model)
        self._function = forward.compiled(self._features_and_gradients, model)
        self._width = 1
        self.norms_on_batch = 0

    def sensitivity(self, first_step: float) -> float:
        """The features' relative change for each unit of a step along the gradient's signs, or NaN if there is none."""
        before, signs = self._features_and_signs()
        rows = before.reshape(-1, self._width)
        spread = np.linalg.norm(rows - rows.mean(0) * (len(rows) > 1))  # What all examples share tells none apart.
        starts = [(variable, backend.to_numpy(variable), sign) for variable, sign in signs]
        step = first_step
        with uninterrupted(), contextlib.ExitStack() as stack:
            for variable, value, _ in starts:
                stack.callback(blocks.assign, variable, value)
            for _ in range(_MOST_TRIES):
                for variable, value, sign in starts:
                    blocks.assign(variable, value - np.float32(step) * sign)
                change = _mean_over_processes(np.linalg.norm(self._run()[0] - before) / spread if spread else math.nan)
                found = change / step
                if _CHANGE / _LEEWAY < change < _CHANGE * _LEEWAY or math.isnan(change):
                    break
                step *= _CHANGE / max(change, _CHANGE / 100)
        return found if 0 < found < math.inf else math.nan

    def _features_and_signs(self) -> tuple[np.ndarray, list[tuple[Variable, np.ndarray]]]:
        """The features, and each variable that has a gradient with that gradient's signs."""
        features, gradients = self._run()
        present = ((v, g) for v, g in zip(self._variables, gradients, strict=True) if g is not None)
        return features, [(v, np.sign(np.nan_to_num(backend.on_host(g))).astype("int8")) for v, g in present]

    def _run(self) -> tuple[np.ndarray, Sequence[Tensor]]:
        with forward.keeping_modules(self._model):
            features, gradients = self._function(self._batch)
        return backend.on_host(features), gradients

    def _features_and_gradients(self, batch: Any) -> tuple[Tensor, list[Tensor]]:
        model, everything = self._model, forward.values_of(self._model.variables)
        copies = [backend.placement.copies(variable)[0] for variable in self._variables]  # Of the first replica.
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)

        def loss_and_features() -> Tensor:
            differentiated = zip(self._variables, map(keras.ops.convert_to_tensor, copies), strict=True)
            with forward.scope_with([*everything, *differentiated]):
                outputs, features = self._call(x)
                loss = keras_internals.training_loss(model, x, y, outputs, sample_weight)
            self._width = features.shape[-1] or 1
            return backend.concatenate([backend.reshape(backend.cast(z, "float32"), (-1,)) for z in (loss, features)])

        both, gradients, _ = backend.gradients.differentiate(loss_and_features, copies, lambda x: x[0] * _LOSS_SCALE)
        return both[1:], list(map(_dense, gradients, self._variables))

    def _call(self, x: Any) -> tuple[Any, Tensor]:
        """The model's outputs, and its features."""
        seen: list[Tensor] = []

        def noting(call: Callable[..., Any], inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            seen.append(inputs)
            return call(inputs, *args, **kwargs)

        before = list(map(_mark_of, self._norms))
        with contextlib.ExitStack() as stack:
            for head in (head for head in roles.heads(self._model) if isinstance(head, roles.LINEAR_LAYERS)):
                stack.enter_context(overriding(head, call=functools.partial(noting, head.call)))
            outputs = forward.in_training(self._model, x)
        self.norms_on_batch = sum(map(_has_used_batch, self._norms, before))
        return outputs, (seen or keras.tree.flatten(outputs))[0]


def _mean_over_processes(value: Any) -> float:
    """Processes that train together see different batches, and have to come to the same rate."""
    count = backend.placement.process()[1]
    return float(
        value if count == 1 else backend.placement.summed_over_processes(np.array([value], "float32"))[0] / count
    )


def _mark_of(norm: Any) -> Any:
    return keras_internals.value_in_stateless_scope(norm.moving_mean) if isinstance(norm, keras.Layer) else None


def _has_used_batch(norm: Any, mark_before: Any) -> bool:
    """Whether a batch normalization, of Keras's or of PyTorch's, has just been called in training mode."""
    return _mark_of(norm) is not mark_before if isinstance(norm, keras.Layer) else norm.training


def _dense(gradient: Any, variable: Variable) -> Tensor:
    if gradient is None:
        return None
    shape = tuple(variable.shape)
    gradient = backend.gradients.standardized(gradient, shape, "float32", variable.name)
    return backend.rows.dense(gradient, shape) if backend.rows and isinstance(gradient, Rows) else gradient
