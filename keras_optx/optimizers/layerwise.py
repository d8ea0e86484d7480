"""Optimizers that size each variable's step by the norm of the variable."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import (
    DECAY_MODES,
    MOMENTUM_MODES,
    over_root,
    update_moments,
    with_decay,
    with_momentum,
)
from keras_optx.rules import (
    Choice,
    Epsilon,
    Flag,
    Hyperparameters,
    Number,
    Patterns,
    Slot,
    Slots,
    Value,
    norm,
    one_minus_power,
    path_matches,
    where,
)


def _trust_ratio(w: Value, x: Value, h: Hyperparameters, coefficient: Any = 1.0, epsilon: Any = 0.0) -> Value | float:
    if not h.layer_adaptation:
        return 1.0
    size, step_size = norm(w), norm(x)
    return where((size == 0) | (step_size == 0), 1.0, coefficient * size / (step_size + epsilon))


def _adaptation(optimizer: "Lamb | LARS", variable: Any) -> dict[str, bool]:
    return {"layer_adaptation": False} if path_matches(variable, optimizer.exclude_from_layer_adaptation) else {}


@keras.saving.register_keras_serializable("keras_optx")
class Lamb(Optimizer):
    """`Adam` whose step for each variable has the norm of the variable, times the learning rate.

        x = m_hat / (sqrt(v_hat) + epsilon)
        w -= learning_rate * norm(w) / norm(x) * x

    `m` and `v` are Adam's, with `beta_1` and `beta_2`, and the hats its corrections for bias.
    The ratio is 1 if either norm is 0.

    Args:
        weight_decay_mode: `"rule"` adds `weight_decay * w` to `x`, as the paper does. The default, as in Keras,
            decays the variable beforehand.
        layer_adaptation: If false, the ratio is 1. It is meant for groups.
        exclude_from_layer_adaptation: Patterns for the paths of variables whose ratio is 1.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: You et al., 2020, "Large batch optimization for deep learning: training BERT in 76 minutes".
    """

    slots = (Slot("momentum"), Slot("velocity"))
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-7)
    weight_decay_mode = Choice(*DECAY_MODES)
    layer_adaptation = Flag(default=True)
    exclude_from_layer_adaptation = Patterns()
    variable_options = _adaptation

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        update_moments(g, state, h.beta_1, h.beta_2)
        x = with_decay(over_root(state.momentum, state.velocity, h, 1 / one_minus_power(h.beta_1, h.t)), w, h)
        return h.learning_rate * _trust_ratio(w, x, h) * x

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, layer_adaptation: bool = True, exclude_from_layer_adaptation: Any = None,
            **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class LARS(Optimizer):
    """`SGD` with momentum, whose gradient for each variable is scaled to a share of the variable's norm.

        x = g + weight_decay * w
        b = momentum * b + learning_rate * trust_coefficient * norm(w) / (norm(x) + epsilon) * x
        w -= b

    If either norm is 0, `x` is not scaled. The results are those of Optax's `lars`.

    Args:
        momentum, nesterov, momentum_mode: As for `SGD`.
        trust_coefficient: That share.
        epsilon: Added to the norm of `x`.
        layer_adaptation, exclude_from_layer_adaptation: As for `Lamb`. Biases and norms' scales usually go without.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: You et al., 2017, "Large batch training of convolutional networks".
    """

    slots = (Slot("momentum"),)
    defaults = {"learning_rate": 1.0}
    positional = ("momentum", "trust_coefficient", "epsilon", "nesterov")
    momentum = Number("[0, 1]", off=0.0, default=0.9)
    trust_coefficient = Number(default=0.001)
    epsilon = Epsilon(default=0.0)
    nesterov = Flag(default=False)
    momentum_mode = Choice(*MOMENTUM_MODES, default="step")
    weight_decay_mode = Choice(*DECAY_MODES, default="rule")
    layer_adaptation = Flag(default=True)
    exclude_from_layer_adaptation = Patterns()
    variable_options = _adaptation

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        x = with_decay(g, w, h)
        ratio = _trust_ratio(w, x, h, h.trust_coefficient, h.epsilon)
        return with_momentum(ratio * x, h.momentum, state, h, h.nesterov)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 1.0, momentum: Any = 0.9, trust_coefficient: Any = 0.001, epsilon: Any = 0.0,
            nesterov: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, l2: Any = 0.0,
            weight_decay_mode: str = "rule", update_scale: Any = 1.0, gradient_scale: Any = 1.0,
            lr_multiplier: Any = 1.0, lazy: bool = False, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False, cautious: bool = False,
            cautious_weight_decay: bool = False, ema_warmup: bool = False, release_gradients: bool = False,
            track_variables: bool = False, momentum_mode: str = "step", layer_adaptation: bool = True,
            exclude_from_layer_adaptation: Any = None,
        ) -> None: ...
