"""Terms that several rules share."""

from keras_optx.rules import Hyperparameters, Slots, Value, maximum, one_minus_power, plus_decay, sqrt

MOMENTUM_MODES = ("step", "gradient")
EPSILON_MODES = ("inside", "outside")
# With the last, the rule applies the decay itself.
DECAY_MODES = ("scaled", "absolute", "rule")


def root(v: Value, h: Hyperparameters) -> Value:
    """The square root of `v`, with `epsilon` inside or outside it."""
    return sqrt(v + h.epsilon) if h.epsilon_mode == "inside" else sqrt(v) + h.epsilon


def with_momentum(x: Value, momentum: Value | None, state: Slots, h: Hyperparameters, nesterov: bool = False) -> Value:
    """The step for direction `x`. The buffer holds past steps, or, as in PyTorch, past directions."""
    if momentum is None:
        return h.learning_rate * x
    holds_steps = h.momentum_mode == "step"
    x = h.learning_rate * x if holds_steps else x
    state.momentum = momentum * state.momentum + x
    step = momentum * state.momentum + x if nesterov else state.momentum
    return step if holds_steps else h.learning_rate * step


def with_decay(x: Value, w: Value, h: Hyperparameters) -> Value:
    """`x` plus the weight decay, if that is left to the rule."""
    is_ours = h.weight_decay is not None and h.weight_decay_mode == "rule"
    return plus_decay(x, h.weight_decay * w, h) if is_ours else x


def toward(mean: Value, x: Value, beta: Value) -> Value:
    """`moving_average`, in the form that leaves a mean which equals `x` exactly as it is."""
    return mean + (x - mean) * (1 - beta)


def update_moments(g: Value, state: Slots, beta_1: Value, beta_2: Value) -> None:
    state.momentum = toward(state.momentum, g, beta_1)
    state.velocity = toward(state.velocity, g * g, beta_2)


def largest_velocity(state: Slots, h: Hyperparameters) -> Value:
    """The second moment or, with `amsgrad`, the largest so far."""
    if not h.amsgrad:
        return state.velocity
    state.velocity_hat = maximum(state.velocity_hat, state.velocity)
    return state.velocity_hat


def corrections(beta_1: Value, beta_2: Value, t: Value) -> tuple[Value, Value]:
    return one_minus_power(beta_1, t), one_minus_power(beta_2, t)


def debiased(rate: Value | float, first: Value | float, second: Value | float) -> Value:
    return rate * sqrt(second) / first


def corrected_root(v: Value, correction: Value | float, h: Hyperparameters) -> Value:
    """`sqrt(v / correction) + epsilon`, times `sqrt(correction)`, so that only scalars are corrected."""
    return sqrt(v) + h.epsilon * sqrt(correction)


def over_root(x: Value, v: Value, h: Hyperparameters, scale: Value | float = 1.0) -> Value:
    """`scale * x / (sqrt(v_hat) + epsilon)`, where `v_hat` is `v` with Adam's correction for its bias."""
    correction = one_minus_power(h.beta_2, h.t)
    return x * (scale * sqrt(correction)) / corrected_root(v, correction, h)
