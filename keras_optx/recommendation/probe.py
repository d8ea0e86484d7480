"""Measures a pretrained model on the batch that is about to train it."""

import contextlib
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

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


class Measures(NamedTuple):
    """What a `Probe` has found. A number that it could not measure is NaN.

    Attributes:
        sensitivity: The features' relative change for each unit of a step along the gradient's signs.
        input_sizes: For each new layer, the mean absolute value of its inputs.
        norms_on_batch: How many batch normalizations have used the batch's own statistics.
    """

    sensitivity: float
    input_sizes: Sequence[float]
    norms_on_batch: int


class Probe:
    """Runs a model on one batch, and leaves its weights, its statistics and its seeds as they were.

    The *features* are the inputs of the model's head, or its outputs if it has none.

    Args:
        variables: The pretrained variables that are being trained, if any are.
        new_layers: The layers whose inputs are to be measured.
    """

    def __init__(
        self, model: keras.Model, variables: Sequence[Variable], new_layers: Sequence[keras.Layer], batch: Any
    ) -> None:
        self._model, self._variables, self._new_layers, self._batch = model, list(variables), new_layers, batch
        self._heads = [head for head in roles.heads(model) if isinstance(head, roles.LINEAR_LAYERS)]
        self._norms = roles.trained_batch_norms(model)
        self._function = forward.compiled(self._results_and_gradients, model)
        self._width, self._norms_on_batch = 1, 0  # The first pass notes both.

    def measure(self, first_step: float) -> Measures:
        sizes, features, gradients = self._run()
        present = ((v, g) for v, g in zip(self._variables, gradients, strict=True) if g is not None)
        signs = [(v, np.sign(np.nan_to_num(backend.on_host(g))).astype("int8")) for v, g in present]
        del gradients
        sensitivity = self._sensitivity(features, signs, first_step) if signs else math.nan
        return Measures(sensitivity, _mean_over_processes(sizes).tolist(), self._norms_on_batch)

    def _sensitivity(self, before: np.ndarray, signs: Sequence[tuple[Variable, np.ndarray]], step: float) -> float:
        """Tries steps until one changes the features by about a tenth."""
        rows = before.reshape(-1, self._width)
        spread = np.linalg.norm(rows - rows.mean(0) * (len(rows) > 1))  # What all examples share tells none apart.
        starts = [backend.to_numpy(variable) for variable, _ in signs]
        with uninterrupted(), contextlib.ExitStack() as stack:
            for (variable, _), start in zip(signs, starts, strict=True):
                stack.callback(blocks.assign, variable, start)
            for _ in range(_MOST_TRIES):
                for (variable, sign), start in zip(signs, starts, strict=True):
                    blocks.assign(variable, start - np.float32(step) * sign)
                change = np.linalg.norm(self._run()[1] - before) / spread if spread else math.nan
                change = _mean_over_processes(np.array([change], "float32")).item()
                found = change / step
                if _CHANGE / _LEEWAY < change < _CHANGE * _LEEWAY or math.isnan(change):
                    break
                step *= _CHANGE / max(change, _CHANGE / 100)
        return found if 0 < found < math.inf else math.nan

    def _run(self) -> tuple[np.ndarray, np.ndarray, Sequence[Tensor]]:
        """The sizes of the new layers' inputs, the features, and the gradients."""
        with forward.keeping_modules(self._model):
            results, gradients = self._function(self._batch)
        sizes, features = np.split(backend.on_host(results), [len(self._new_layers)])
        return sizes, features, gradients

    def _results_and_gradients(self, batch: Any) -> tuple[Tensor, list[Tensor]]:
        model, everything = self._model, forward.values_of(self._model.variables)
        copies = [backend.placement.copies(variable)[0] for variable in self._variables]  # Of the first replica.
        x, y, sample_weight = keras.utils.unpack_x_y_sample_weight(batch)

        def loss_and_results() -> Tensor:
            differentiated = zip(self._variables, map(keras.ops.convert_to_tensor, copies), strict=True)
            with forward.scope_with([*everything, *differentiated]):
                outputs, results = self._call(x)
                loss = keras_internals.training_loss(model, x, y, outputs, sample_weight)
            return backend.concatenate([backend.reshape(backend.cast(z, "float32"), (-1,)) for z in (loss, *results)])

        if not copies:
            return loss_and_results()[1:], []
        both, gradients, _ = backend.gradients.differentiate(loss_and_results, copies, lambda x: x[0] * _LOSS_SCALE)
        return both[1:], list(map(_dense, gradients, self._variables))

    def _call(self, x: Any) -> tuple[Any, list[Tensor]]:
        """The model's outputs; and the size of each new layer's inputs, followed by the features."""
        seen: dict[keras.Layer, Tensor] = {}

        def noting(layer: keras.Layer, call: Callable[..., Any], inputs: Tensor, *args: Any, **kwargs: Any) -> Any:
            seen.setdefault(layer, backend.cast(inputs, "float32"))
            return call(inputs, *args, **kwargs)

        before = list(map(_mark_of, self._norms))
        with contextlib.ExitStack() as stack:
            for layer in dict.fromkeys([*self._new_layers, *self._heads]):
                stack.enter_context(overriding(layer, call=functools.partial(noting, layer, layer.call)))
            outputs = forward.in_training(self._model, x)
        features = next((seen[head] for head in self._heads if head in seen), keras.tree.flatten(outputs)[0])
        self._width, self._norms_on_batch = features.shape[-1] or 1, sum(map(_has_used_batch, self._norms, before))
        unseen = backend.constant(math.nan, "float32")
        return outputs, [
            *(keras.ops.mean(keras.ops.abs(seen.get(layer, unseen))) for layer in self._new_layers),
            features,
        ]


def _mean_over_processes(values: np.ndarray) -> np.ndarray:
    """Processes that train together see different batches, and have to come to the same rates."""
    count = backend.placement.process()[1]
    return backend.placement.summed_over_processes(values) / count if count > 1 and values.size else values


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
    return backend.rows.dense(gradient, shape) if isinstance(gradient, Rows) else gradient
