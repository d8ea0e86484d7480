"""Terms that several rules share."""

from keras_optx.expression import Value, sqrt
from keras_optx.step.formulas import Hyperparameters, Slots

MOMENTUM_MODES = ("step", "gradient")
EPSILON_MODES = ("inside", "outside")


def root(v: Value, h: Hyperparameters) -> Value:
    """The square root of `v`, with `epsilon` inside or outside it."""
    return sqrt(v + h.epsilon) if h.epsilon_mode == "inside" else sqrt(v) + h.epsilon


def moving_average(average: Value, x: Value, decay: Value) -> Value:
    return decay * average + (1 - decay) * x


def with_momentum(x: Value, state: Slots, h: Hyperparameters, nesterov: bool = False) -> Value:
    """The step for direction `x`. The buffer holds past steps, or, as in PyTorch, past directions."""
    if h.momentum is None:
        return h.learning_rate * x
    holds_steps = h.momentum_mode == "step"
    x = h.learning_rate * x if holds_steps else x
    state.momentum = h.momentum * state.momentum + x
    step = h.momentum * state.momentum + x if nesterov else state.momentum
    return step if holds_steps else h.learning_rate * step
