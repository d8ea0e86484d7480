"""Muon."""

import functools
import math
from typing import TYPE_CHECKING, Any

import keras

from keras_optx.optimizer import Optimizer
from keras_optx.optimizers.terms import (
    corrections,
    debiased,
    update_moments,
)
from keras_optx.rules import (
    Choice,
    Epsilon,
    Flag,
    Hyperparameters,
    Integer,
    Number,
    Patterns,
    Slot,
    Slots,
    Value,
    mean,
    on_tensors,
    path_matches,
    sqrt,
)


def _transposed(x: Any) -> Any:
    return x.T if hasattr(x, "T") else keras.ops.transpose(x)  # On PyTorch, `keras.ops` narrows float64.


def _orthogonalized(steps: int, x: Any, a: Any, b: Any, c: Any) -> Any:
    """Takes the singular values of `x`, which are at most 1, close to 1."""
    is_tall = x.shape[0] > x.shape[1]
    x = _transposed(x) if is_tall else x
    for _ in range(steps):
        gram = x @ _transposed(x)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return _transposed(x) if is_tall else x


def _matrix_step(g: Value, state: Slots, h: Hyperparameters) -> Value:
    state.momentum = h.momentum * state.momentum + g
    x = g + h.momentum * state.momentum if h.nesterov else state.momentum
    x = x / (sqrt(mean(x * x) * h.size) + 1e-7)
    x = on_tensors(functools.partial(_orthogonalized, h.ns_steps), x, h.muon_a, h.muon_b, h.muon_c)
    if h.rms_rate is None:
        return h.learning_rate * x
    return on_tensors(lambda x, rate: x * (rate * math.sqrt(max(x.shape))), x, h.learning_rate * h.rms_rate)


def _adam_step(g: Value, state: Slots, h: Hyperparameters) -> Value:
    update_moments(g, state, h.adam_beta_1, h.adam_beta_2)
    rate = debiased(h.learning_rate * h.adam_lr_ratio, *corrections(h.adam_beta_1, h.adam_beta_2, h.t))
    return rate * state.momentum / (sqrt(state.velocity) + h.epsilon)


@keras.saving.register_keras_serializable("keras_optx")
class Muon(Optimizer):
    """Moves each matrix along its momentum made nearly orthogonal, and everything else as `AdamW` does.

        m = momentum * m + g
        x = g + momentum * m if nesterov else m,  divided by its norm
        ns_steps times:  x = muon_a * x + (muon_b * A + muon_c * A @ A) @ x,  where A = x @ x.T
        w -= learning_rate * (rms_rate * sqrt(max(w.shape)) * x + weight_decay * w)

    AdamW takes variables that are not matrices, those whose path matches one of `exclude_layers`, and with
    `exclude_embeddings` those whose path holds "embedding". It has `adam_beta_1`, `adam_beta_2`, `adam_weight_decay`,
    `epsilon`, and `adam_lr_ratio` times the learning rate. It runs natively; the matrices run portably.

    The arguments are Keras's and those of `keras_optx.Optimizer`.

    References: Jordan et al., 2024, "Muon: an optimizer for hidden layers in neural networks"; Liu et al., 2025,
    "Muon is scalable for LLM training".
    """

    slots = (Slot("momentum"), Slot("velocity"))
    defaults = {"weight_decay": 0.004}
    positional = (
        *("adam_beta_1", "adam_beta_2", "adam_weight_decay", "epsilon", ..., "exclude_layers", "exclude_embeddings"),
        *("muon_a", "muon_b", "muon_c", "adam_lr_ratio", "momentum", "ns_steps", "nesterov", "rms_rate"),
    )
    adam_beta_1 = Number("[0, 1)", default=0.9)
    adam_beta_2 = Number("[0, 1)", default=0.999)
    adam_weight_decay = Number(off=0.0, traced_when_off=True, default=0.004)
    epsilon = Epsilon(default=1e-7)
    exclude_layers = Patterns()
    exclude_embeddings = Flag(default=True, per_group=False)
    muon_a = Number("(-inf, inf)", default=3.4445)
    muon_b = Number("(-inf, inf)", default=-4.7750)
    muon_c = Number("(-inf, inf)", default=2.0315)
    adam_lr_ratio = Number(default=1)
    momentum = Number("[0, 1]", default=0.95)
    ns_steps = Integer(bits=7, default=5)
    nesterov = Flag(default=True)
    rms_rate = Number("(0, inf)", off=0.0, default=0.2)
    weight_decay_mode = Choice("rule", default="rule")

    def variable_options(self, variable: Any) -> dict[str, bool]:
        excluded = [*self.exclude_layers, *(["(?i)embedding"] if self.exclude_embeddings else [])]
        return {"orthogonal": len(variable.shape) == 2 and not path_matches(variable, excluded)}

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        step = _matrix_step(g, state, h) if h.orthogonal else _adam_step(g, state, h)
        decay = h.weight_decay if h.orthogonal else h.adam_weight_decay
        return step + h.learning_rate * decay * w if decay is not None and h.decays else step

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 0.001, adam_beta_1: Any = 0.9, adam_beta_2: Any = 0.999,
            adam_weight_decay: Any = 0.004, epsilon: Any = 1e-07, weight_decay: Any = 0.004, clipnorm: Any = None,
            clipvalue: Any = None, global_clipnorm: Any = None, use_ema: bool = False, ema_momentum: Any = 0.99,
            ema_overwrite_frequency: int | None = None, loss_scale_factor: float | None = None,
            gradient_accumulation_steps: int | None = None, name: str | None = None, exclude_layers: Any = None,
            exclude_embeddings: bool = True, muon_a: Any = 3.4445, muon_b: Any = -4.775, muon_c: Any = 2.0315,
            adam_lr_ratio: Any = 1, momentum: Any = 0.95, ns_steps: int = 5, nesterov: bool = True, rms_rate: Any = 0.2,
            *, l2: Any = 0.0, weight_decay_mode: str = "rule", update_scale: Any = 1.0, gradient_scale: Any = 1.0,
            lr_multiplier: Any = 1.0, lazy: bool = False, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False,
        ) -> None: ...
        # fmt: on
