"""Adam and its near relatives."""

from typing import TYPE_CHECKING, Any, ClassVar, Unpack, cast

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import (
    EPSILON_MODES,
    corrected_root,
    corrections,
    debiased,
    largest_velocity,
    root,
    update_moments,
)
from keras_optx.rules import Choice, Epsilon, Flag, Hyperparameters, Number, Slot, Slots, Value


def _corrections(h: Hyperparameters) -> tuple[Value | float, Value | float]:
    return corrections(h.beta_1, h.beta_2, h.t) if h.bias_correction else (1.0, 1.0)


def corrected_rate(h: Hyperparameters) -> Value:
    return debiased(h.learning_rate, *_corrections(h))


def adaptive_rate(g: Value, state: Slots, h: Hyperparameters) -> Value:
    """Updates both moments, and returns each element's rate."""
    update_moments(g, state, h.beta_1, h.beta_2)
    velocity = largest_velocity(state, h)
    if h.epsilon_mode == "corrected":
        return corrected_rate(h) / corrected_root(velocity, _corrections(h)[1], h)
    return corrected_rate(h) / root(velocity, h)


@keras.saving.register_keras_serializable("keras_optx")
class Adam(Optimizer):
    """Momentum, with each element's rate scaled by its recent root mean square.

        m += (1 - beta_1) * (g - m)
        v += (1 - beta_2) * (g**2 - v)
        alpha_t = learning_rate * sqrt(1 - beta_2**t) / (1 - beta_1**t)
        w -= alpha_t * m / (sqrt(v) + epsilon)

    With `amsgrad`, the largest `v` so far stands in for `v`.

    Args:
        epsilon_mode: `"outside"` the root, as above; `"inside"` it; or `"corrected"`, added to the root of the
            bias-corrected `v`, as in the paper's Algorithm 1, PyTorch and Optax.
        bias_correction: If false, `alpha_t` is the learning rate.

    The other arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Kingma and Ba, 2015, "Adam: a method for stochastic optimization".
    """

    slots = (Slot("momentum"), Slot("velocity"), Slot("velocity_hat"))
    positional: ClassVar[tuple[str, ...]] = ("beta_1", "beta_2", "epsilon", "amsgrad")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-7)
    amsgrad = Flag(default=False)
    epsilon_mode = Choice(*EPSILON_MODES, "corrected", default="outside")
    bias_correction = Flag(default=True)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return adaptive_rate(g, state, h) * state.momentum

    @property
    def alpha_t(self) -> float:
        """The bias-corrected learning rate of the last update."""
        return cast(float, corrected_rate(self.last_hyperparameters("alpha_t")))

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            amsgrad: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "outside",
            bias_correction: bool = True, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class AdamW(Adam):
    """`Adam` with decoupled weight decay: `w -= learning_rate * weight_decay * w`.

    Reference: Loshchilov and Hutter, 2019, "Decoupled weight decay regularization".
    """

    defaults = {"weight_decay": 0.004}
    positional = ("weight_decay",)

    def settle_arguments(self, arguments: dict[str, Any]) -> None:
        if arguments["weight_decay"] is None:
            raise ValueError("Argument `weight_decay` must be a number. Received: weight_decay=None")

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, weight_decay: Any = 0.004, beta_1: Any = 0.9, beta_2: Any = 0.999,
            epsilon: Any = 1e-07, amsgrad: bool = False, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "outside",
            bias_correction: bool = True, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class AMSGrad(Adam):
    """`Adam` with `amsgrad=True`: the largest `v` so far stands in for `v`.

    Reference: Reddi et al., 2018, "On the convergence of Adam and beyond".
    """

    defaults = {"amsgrad": True}

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            amsgrad: bool = True, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, epsilon_mode: str = "outside",
            bias_correction: bool = True, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)


@keras.saving.register_keras_serializable("keras_optx")
class LazyAdam(Adam):
    """`Adam` with `lazy=True`: it updates only those rows of a table that the batch has used."""

    defaults = {"lazy": True}

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-07,
            amsgrad: bool = False, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, l2: Any = 0.0,
            weight_decay_mode: str = "scaled", update_scale: Any = 1.0, gradient_scale: Any = 1.0,
            lr_multiplier: Any = 1.0, lazy: bool = True, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False, cautious: bool = False,
            cautious_weight_decay: bool = False, ema_warmup: bool = False, release_gradients: bool = False,
            track_variables: bool = False, epsilon_mode: str = "outside", bias_correction: bool = True,
        ) -> None: ...
