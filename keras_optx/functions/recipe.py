"""`recommended`, the optimizer that needs no arguments."""

from typing import Any

import keras
import numpy as np

from keras_optx.base.optimizer import Optimizer
from keras_optx.recommendation.optimizer import Recommended
from keras_optx.recommendation.pretrained import ALL_BUT_THE_HEAD, check_matches
from keras_optx.settings.hyperparameters import Constant, Flag, check_integer
from keras_optx.settings.selection import Candidates, Selection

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
        learning_rate: It scales all the rates. The default is 0.04, which is Muon's rate in large batches. With
            `pretrained`, it is the rate of the pretrained variables alone, in the place of the one that is measured.
        pretrained: What starts from trained weights, such as a backbone: anything that a `Group` takes, or `True` for
            all but the head. Its rate follows from how far a small step moves the model on the first batch.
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
    if (selection := _selection_of(pretrained)) and learning_rate is not None:
        options["pretrained_rate"] = options["learning_rate"]
    optimizer = Recommended(**options)
    optimizer.pretrained = selection
    if model is None:
        return optimizer
    check_matches(selection, Candidates(model.weights, model))
    return optimizer.bind(model)


def _selection_of(pretrained: Any) -> Selection | None:
    if pretrained is None or isinstance(pretrained, int | np.bool_):
        return Selection(ALL_BUT_THE_HEAD, "`pretrained`") if Flag().check(pretrained or False, "pretrained") else None
    return Selection(pretrained, "`pretrained`")
