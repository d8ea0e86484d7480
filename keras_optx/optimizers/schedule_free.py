"""Schedule-free AdamW."""

from typing import TYPE_CHECKING, Any, Unpack

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.shared import Shared
from keras_optx.optimizers.terms import over_root, toward
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value, maximum, minimum, plus_decay, where


@keras.saving.register_keras_serializable("keras_optx")
class ScheduleFreeAdamW(Optimizer):
    """Replaces a decaying learning rate with a running mean of the iterates. With Adam's `v_hat` and `beta_2`:

        lr = learning_rate * min(t / warmup_steps, 1)
        z -= lr * (g / (sqrt(v_hat) + epsilon) + weight_decay * w)
        x = the mean of all z so far, each weighted by the square of the highest lr up to then
        w = (1 - beta_1) * z + beta_1 * x

    `z` and `x` start at `w`. Only `z` is stored, in the slot `momentum`, as in Keras. The model is best
    at `x`, which `averaged()` and `callbacks.UseAverage` give.

    These are the results of the authors' `schedulefree`. Keras 3.16 gives them only on JAX, and without a warm-up or a
    decay. On TensorFlow and PyTorch it also behaves as if `beta_1` were 1, whatever it is given.

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Defazio et al., 2024, "The road less scheduled".
    """

    slots = (
        *(Slot("momentum", initial="weight"), Slot("velocity")),
        *(Slot(name, per="variable", optional=True) for name in ("highest_rate", "samples")),
    )
    decays_in_rule = True
    defaults = {"learning_rate": 0.0025}
    positional = ("beta_1", "beta_2", "epsilon", "warmup_steps")
    beta_1 = Number("[0, 1]", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-8)
    warmup_steps = Number(default=0)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.velocity = toward(state.velocity, g * g, h.beta_2)
        rate = h.learning_rate * minimum(h.t / h.warmup_steps, 1.0)
        move = over_root(g, state.velocity, h, rate)
        if h.weight_decay is not None:
            move = plus_decay(move, w * (h.weight_decay * (rate if h.weight_decay_mode == "scaled" else 1.0)), h)
        # The sum of the mean's weights, in units of the latest. State without it, such as Keras's, weighed all alike.
        highest = maximum(state.highest_rate, rate)
        earlier = state.samples * where(highest > 0, state.highest_rate / highest, 0.0) ** 2
        samples = where(state.samples == 0, h.t - 1, earlier) + 1
        state.highest_rate, state.samples = highest, samples
        # The last two lines above, with `x` eliminated.
        step = (w - state.momentum) * (1 / samples) + move * (1 - h.beta_1 + h.beta_1 / samples)
        state.momentum -= move
        return step

    @staticmethod
    def averaged_weight(w: Any, state: Any, h: Any) -> Any:
        if h.beta_1 == 0:
            raise ValueError("With `beta_1=0` the weights hold nothing of the average, and no slot does.")
        return w + (w - state.momentum) * ((1 - h.beta_1) / h.beta_1)

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.0025, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-08,
            warmup_steps: Any = 0, weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None,
            global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, **shared: Unpack[Shared],
        ) -> None: super().__init__(**shared)
