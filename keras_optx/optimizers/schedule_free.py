"""Schedule-free AdamW."""

from typing import TYPE_CHECKING, Any

import keras

from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import over_root, toward
from keras_optx.rules import Epsilon, Hyperparameters, Number, Slot, Slots, Value, minimum


@keras.saving.register_keras_serializable("keras_optx")
class ScheduleFreeAdamW(Optimizer):
    """Replaces a decaying learning rate with a running mean of the iterates. With Adam's `v_hat` and `beta_2`:

        z -= learning_rate * min(t / warmup_steps, 1) * g / (sqrt(v_hat) + epsilon)
        x += (z - x) / t
        w = (1 - beta_1) * z + beta_1 * x

    `z` and `x` start at `w`. Only `z` is stored, in the slot `momentum`, as in Keras. The model is best
    at `x`, which `averaged()` and `callbacks.UseAverage` give.

    These are Keras's results on JAX. On TensorFlow and PyTorch, Keras 3.16 reads `z` after it has overwritten it, and
    so behaves as if `beta_1` were 1, whatever it is given. Pass `beta_1=1` for those results.

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    Reference: Defazio et al., 2024, "The road less scheduled".
    """

    slots = (Slot("momentum", initial="weight"), Slot("velocity"))
    defaults = {"learning_rate": 0.0025}
    positional = ("beta_1", "beta_2", "epsilon", "warmup_steps")
    beta_1 = Number("[0, 1]", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon(default=1e-8)
    warmup_steps = Number(default=0)

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        state.velocity = toward(state.velocity, g * g, h.beta_2)
        move = over_root(g, state.velocity, h, h.learning_rate * minimum(h.t / h.warmup_steps, 1.0))
        # The last two lines above, with `x` eliminated.
        step = (w - state.momentum) * (1 / h.t) + move * (1 - h.beta_1 + h.beta_1 / h.t)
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
            gradient_accumulation_steps: int | None = None, name: str | None = None, *, l2: Any = 0.0,
            weight_decay_mode: str = "scaled", update_scale: Any = 1.0, gradient_scale: Any = 1.0,
            lr_multiplier: Any = 1.0, lazy: bool = False, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False, cautious: bool = False,
            cautious_weight_decay: bool = False, ema_warmup: bool = False,
        ) -> None: ...
        # fmt: on
