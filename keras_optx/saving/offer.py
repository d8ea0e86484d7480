"""The optimizer's state in one of Keras's files, until it is known whether the optimizer resumes from it."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import keras

from keras_optx.backends import Variable
from keras_optx.saving.checks import State
from keras_optx.saving.matching import Loading

SavedWrapper = tuple[keras.optimizers.Optimizer, Sequence[Any]]  # With the saved values of its own variables.


@dataclasses.dataclass
class Offer:
    read: Callable[[], State]  # For the state of Keras's own optimizers, ours has to be built first.
    loading: Loading
    wrappers: Sequence[SavedWrapper]  # Loss scaling or a `MultiOptimizer`, which resume only if the optimizer does.
    void: list[Variable] = dataclasses.field(default_factory=list)  # Variables whose records are not to be used.
    is_on_show: bool = False  # Whether its slots are in the optimizer's, so that `averaged()` can read them.
