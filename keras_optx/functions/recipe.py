"""`recommended`, the optimizer that needs no arguments."""

from typing import Any

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.recommendation.optimizer import Recommended
from keras_optx.settings.hyperparameters import Constant, check_integer

_OF_ADAM = {"beta_1": "adam_beta_1", "beta_2": "adam_beta_2"}


def recommended(
    model: keras.Model | None = None,
    steps: int | None = None,
    *,
    learning_rate: float | None = None,
    pretrained: Any = False,
    batch_size: int | None = None,
    **options: Any,
) -> Optimizer:
    """An optimizer that needs no tuning: `model.compile(ox.recommended(), loss)`.

    When training starts, it chooses Muon's rule or Adam's for each variable, with a rate and a weight decay, from the
    variable's layer and the size of a batch. Its `summary()` shows what was chosen, and why. `fit` validates, saves and
    ends at an average of the weights, and has the rate fall to 0 by its last epoch.

    Args:
        model: For a loop of your own, the model that it trains.
        steps: The number of batches in the whole run, if that is a loop of your own, or takes several calls of `fit`.
        learning_rate: It scales all the rates. The default is 0.04, which is Muon's rate in large batches.
        pretrained: The variables that start from trained weights.
        batch_size: For a loop of your own, the number of examples in a batch. It is taken to be 32 otherwise.
        **options: Any other arguments of `Muon`, such as `guards` and `groups`, which replace those chosen here.
    """
    if model is not None and not isinstance(model, keras.Model):
        raise TypeError(f"Argument `model` must be a Keras model. Received: model={model!r}")
    options = {_OF_ADAM.get(name, name): value for name, value in options.items()}
    if learning_rate is not None:
        options["learning_rate"] = Constant("(0, inf)").check(learning_rate, "learning_rate")
    if batch_size is not None:
        options["batch_size"] = check_integer(batch_size, "batch_size", 1)
    if steps is not None:
        options["steps"] = check_integer(steps, "steps", 1)
    optimizer = Recommended(**options)
    return optimizer if model is None else optimizer.bind(model)
