"""Prodigy."""

import math
from typing import TYPE_CHECKING, Any

import keras

from keras_optx.base.optimizer import Optimizer
from keras_optx.optimizers.terms import corrections, debiased
from keras_optx.rules import (
    Choice,
    Epsilon,
    Flag,
    Hyperparameters,
    Number,
    RuleError,
    Slot,
    Slots,
    Value,
    maximum,
    moving_average,
    norm,
    sqrt,
    total,
    where,
)


def _rate(h: Hyperparameters) -> Value:
    return debiased(h.learning_rate, *corrections(h.beta_1, h.beta_2, h.t)) if h.bias_correction else h.learning_rate


@keras.saving.register_keras_serializable("keras_optx")
class Prodigy(Optimizer):
    """`AdamW` that finds its own rate `d`, from how far the weights have come. Leave `learning_rate` at 1.

    A schedule that decays from 1 still helps. `d` starts at `d0`, and the sums are over all variables:

        m, v = the averages of d * g and (d * g)**2, whose decays are beta_1 and beta_2
        r = sqrt(beta_2) * r + learning_rate * d**2 * sum(g * (first w - w))
        s = sqrt(beta_2) * s + learning_rate * d**2 * g
        w -= learning_rate * d * (m / (sqrt(v) + next d * epsilon) + weight_decay * w)
        next d = max(d, d_coef * r / sum(abs(s)))

    Args:
        bias_correction: Whether the learning rate has Adam's corrections, which act as a warm-up.
        safeguard_warmup: Whether `s` leaves out the learning rate, so that a warm-up does not inflate `d`.
            Groups still count by their share of the highest rate.

    The other arguments are those of `keras_optx.Optimizer`.

    Reference: Mishchenko and Defazio, 2023, "Prodigy: an expeditiously adaptive parameter-free learner".
    """

    slots = (
        *(Slot("momentum"), Slot("velocity"), Slot("gradient_sum", holds="sum"), Slot("start", initial="weight")),
        *(Slot(name, per="variable", initial="d0") for name in ("distance", "last_distance")),
        Slot("progress", per="variable"),
    )
    defaults = {"learning_rate": 1.0}
    positional = ("beta_1", "beta_2", "epsilon")
    beta_1 = Number("[0, 1)", default=0.9)
    beta_2 = Number("[0, 1)", default=0.999)
    epsilon = Epsilon("(0, inf)", default=1e-8)
    d0 = Number("[1e-12, inf)", fixed=True, default=1e-6, per_group=False)
    d_coef = Number("(0, inf)", default=1.0, per_group=False)
    bias_correction = Flag(default=False)
    safeguard_warmup = Flag(default=False)
    weight_decay_mode = Choice("rule", default="rule")

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        if h.lazy:
            raise RuleError("It cannot be `lazy`: its rate comes from a sum over every row.")
        d = state.last_distance = state.distance
        weight, decay = d / h.d0 * d, sqrt(h.beta_2)  # Over `d0`, to stay clear of underflow.
        total_of_g = decay * state.gradient_sum + (weight if h.safeguard_warmup else weight * _rate(h)) * g
        is_idle = h.learning_rate == 0
        state.momentum = where(is_idle, state.momentum, moving_average(state.momentum, d * g, h.beta_1))
        state.velocity = where(is_idle, state.velocity, moving_average(state.velocity, (d * g) ** 2, h.beta_2))
        state.gradient_sum = where(is_idle, state.gradient_sum, total_of_g)
        if h.safeguard_warmup:  # It leaves out what all the rates share, and not how they differ.
            size = norm(state.gradient_sum * h.learning_rate, 1, "global") / norm(h.learning_rate, math.inf, "global")
        else:
            size = norm(state.gradient_sum * (1 - is_idle), 1, "global")
        progress = decay * state.progress + total(weight * _rate(h) * g * (state.start - w), "global")
        state.progress = where(size > 0, progress, state.progress)
        # A variable that joins later takes the others' distance after its first update.
        state.distance = maximum(norm(d, math.inf, "global"), where(size > 0, h.d_coef * state.progress / size, 0.0))
        return d * _rate(h) * state.momentum / (sqrt(state.velocity) + state.distance * h.epsilon)

    @staticmethod
    def share_to_decay(state: Slots, h: Hyperparameters) -> Value | None:
        return None if h.weight_decay is None else state.last_distance * _rate(h) * h.weight_decay

    @property
    def d(self) -> float:
        """The rate that it has found so far."""
        store, spec = self._engine.store, self._engine.pipeline.rule_slots["distance"]
        self._engine.check_attached()
        return max([self.d0, *store.counts(spec, store.entries.values()).get()])

    if TYPE_CHECKING:  # Written by `./dev signatures`.
        # fmt: off
        def __init__(
            self, learning_rate: Any = 1.0, beta_1: Any = 0.9, beta_2: Any = 0.999, epsilon: Any = 1e-08,
            weight_decay: Any = None, clipnorm: Any = None, clipvalue: Any = None, global_clipnorm: Any = None,
            use_ema: bool = False, ema_momentum: Any = 0.99, ema_overwrite_frequency: int | None = None,
            loss_scale_factor: float | None = None, gradient_accumulation_steps: int | None = None,
            name: str | None = None, *, l2: Any = 0.0, weight_decay_mode: str = "rule", update_scale: Any = 1.0,
            gradient_scale: Any = 1.0, lr_multiplier: Any = 1.0, lazy: bool = False, groups: Any = (), guards: Any = (),
            track_grad_norm: bool = False, manual_accumulation: bool = False, broadcast_every: int | None = None,
            slot_dtype: str | None = None, seed: int = 0, shard_state: bool = False, cautious: bool = False,
            cautious_weight_decay: bool = False, ema_warmup: bool = False, release_gradients: bool = False,
            track_variables: bool = False, d0: Any = 1e-06, d_coef: Any = 1.0, bias_correction: bool = False,
            safeguard_warmup: bool = False,
        ) -> None: ...
