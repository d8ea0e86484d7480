"""Gives batch normalization the statistics that belong to the average of the weights, at the end of each epoch."""

import contextlib
from collections.abc import Sequence
from typing import Any

import keras
import numpy as np

from keras_optx.interface import Remote, Tensor, backend, keras_internals
from keras_optx.interface.overriding import overriding
from keras_optx.recommendation import forward
from keras_optx.settings import roles
from keras_optx.state import blocks


def can_be_renewed(model: keras.Model) -> bool:
    """Whether a plain call of the model, in this process alone, gives all the statistics that training gathers."""
    with keras_internals.strategy_scope(model):
        is_alone = backend.placement.process()[1] == 1 and not any(isinstance(v, Remote) for v in model.weights)
    are_layers = all(isinstance(norm, keras.Layer) for norm in roles.trained_batch_norms(model))
    return is_alone and are_layers and keras_internals.has_stock_train_step(model)


class Renewal:
    """Measures a model's trainable batch normalizations, by a forward pass that is traced once and writes nothing."""

    def __init__(self, model: keras.Model, norms: Sequence[keras.layers.BatchNormalization]) -> None:
        self._model, self.norms = model, list(norms)
        self._moving = [variable for norm in norms for variable in (norm.moving_mean, norm.moving_variance)]
        self._variables = model.variables
        self._measure = forward.compiled(backend.tracing.untraced(self._statistics), model)

    def renew(self, batches: Sequence[Any]) -> None:
        """Sets the statistics to their mean over those of the batches that give finite ones."""
        inputs = [keras.utils.unpack_x_y_sample_weight(batch)[0] for batch in batches]
        with forward.keeping_modules(self._model):
            measured = np.array([backend.on_host(statistics) for statistics in list(map(self._measure, inputs))])
        if inputs and (are_finite := np.isfinite(measured).all(1)).any():
            mean = np.average(measured[are_finite], 0, np.array(list(map(forward.examples_in, inputs)))[are_finite])
            ends = np.cumsum([variable.shape[0] for variable in self._moving])
            for variable, value in zip(self._moving, np.split(mean, ends[:-1]), strict=True):
                blocks.assign(variable, value)

    def _statistics(self, x: Any) -> Tensor:
        """One batch's statistics, side by side. A layer that the model calls in inference mode gives those it has."""
        with contextlib.ExitStack() as stack:
            for norm in self.norms:
                stack.enter_context(overriding(norm, momentum=0.0))
            stack.enter_context(forward.scope_with(forward.values_of(self._variables)))
            forward.in_training(self._model, x)
            dtype = keras.backend.result_type("float32", *(variable.dtype for variable in self._moving))
            return backend.concatenate([backend.cast(variable.value, dtype) for variable in self._moving])
