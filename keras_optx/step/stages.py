"""The stages that every optimizer has."""

import math

from keras_optx.ir import expression as e
from keras_optx.ir.expression import Value, where
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings.hyperparameters import Choice, ClipLimit, Flag, Number, Period, declared_settings
from keras_optx.step.rule import Hyperparameters, Slots, next_norm
from keras_optx.step.scalars import EveryNth
from keras_optx.step.stage import GradientStage, UpdateStage
from keras_optx.step.watch import Watch


class Clips(GradientStage):
    """Keras's `clipnorm`, `global_clipnorm` and `clipvalue`."""

    clipnorm = ClipLimit()
    clipvalue = ClipLimit()
    global_clipnorm = ClipLimit(per_group=False)

    @staticmethod
    def check(g: Value, w: Value, state: Slots, h: Hyperparameters, watch: Watch) -> Value:
        for bound, scope in ((h.clipnorm, "variable"), (h.global_clipnorm, "global")):
            if bound is not None:
                size = watch.norm(g, 2, scope)
                watch.note_clip(size > bound)
                g = g * where(size <= bound, 1.0, bound / size)
        if h.clipvalue is None:
            return g
        if watch.is_reported:
            watch.note_clip(watch.norm(g, math.inf, "variable") > h.clipvalue)
        return e.limit(g, h.clipvalue)


CLIPS = tuple(declared_settings(Clips))


class CoupledDecay(UpdateStage):
    l2 = Number(off=0.0)

    @staticmethod
    def before_rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return g if h.l2 is None else g + h.l2 * w


class Caution(UpdateStage):
    """Liang et al., 2024, "Cautious optimizers: improving training with one line of code"."""

    cautious = Flag()

    @staticmethod
    def after_rule(step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        if not h.cautious:
            return step
        agrees = _sign_agrees(_with_its_sign(step), g)
        count = next_norm(1.0, 1.0, "variable") if h.lazy else h.size
        return where(agrees, step * (1 / e.maximum(next_norm(agrees, 1.0, "variable") / count, 1e-3)), step * 0)


def _with_its_sign(step: Value) -> Value:
    """Leaves out positive divisors, so that the pass which counts need not read a second moment."""
    if step.op == "multiply":
        return _with_its_sign(step.inputs[0]) * _with_its_sign(step.inputs[1])
    return _with_its_sign(step.inputs[0]) if step.op == "divide" and _is_a_size(step.inputs[1]) else step


def _is_a_size(x: Value) -> bool:
    if x.op in ("add", "multiply"):
        return all(map(_is_a_size, x.inputs))
    return x.op in ("sqrt", "abs") or (x.op == "scalar" and x.argument == "epsilon")


def _sign_agrees(a: Value, b: Value) -> Value:
    return where(b > 0, a, where(b < 0, -a, 0.0)) > 0  # Their product could underflow.


def plus_decay(step: Value, decay: Value, h: Hyperparameters) -> Value:
    """`step + decay`. Under `cautious_weight_decay`, it spares what the step moves away from 0 (Chen et al., 2025)."""
    return step + (where(_sign_agrees(-step, decay), 0.0, decay) if h.cautious_weight_decay else decay)


class DecayOfTheRule(UpdateStage):
    def __init__(self, owner: UpdateStage) -> None:
        self._owner = owner
        self.slots = owner.slots  # type: ignore[misc]

    def after_rule(self, step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:  # type: ignore[override]
        return step if (rate := self._owner.share_to_decay(state, h)) is None else plus_decay(step, rate * w, h)


class WeightDecay(UpdateStage):
    weight_decay = Number(off=0.0, traced_when_off=True)
    weight_decay_mode = Choice("scaled", "absolute")
    cautious_weight_decay = Flag(needs=("weight_decay", "adam_weight_decay"))

    @staticmethod
    def weight_for_rule(w: Value, state: Slots, h: Hyperparameters) -> Value:
        return w if (decay := _decay(w, h)) is None else w - decay

    @staticmethod
    def after_rule(step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return step if (decay := _decay(w, h)) is None else plus_decay(step, decay, h)


def _decay(w: Value, h: Hyperparameters) -> Value | None:
    if h.weight_decay is None or h.weight_decay_mode == "rule":
        return None
    return w * (h.weight_decay * h.learning_rate if h.weight_decay_mode == "scaled" else h.weight_decay)


DECAYS = frozenset({"weight_decay", "l2"})  # What `exclude_from_weight_decay` turns off.


class UpdateScale(UpdateStage):
    update_scale = Number()

    @staticmethod
    def after_rule(step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return h.update_scale * step


AVERAGE = SlotSpec("average", keeps_precision=True)


class WeightAverage(UpdateStage):
    slots = (AVERAGE,)
    use_ema = Flag()
    ema_momentum = Number("[0, 1]")
    ema_overwrite_frequency = Period(1)
    ema_warmup = Flag(needs=["use_ema"])

    def __init__(self, owner: UpdateStage) -> None:
        self._owner = owner

    def after_update(self, w: Value, state: Slots, h: Hyperparameters) -> Value:  # type: ignore[override]
        if not h.use_ema:
            return w
        momentum = self._owner.momentum_of_average(h)
        average = state.average = where(h.t == 1, w, momentum * state.average + (1 - momentum) * w)
        period = h.ema_overwrite_frequency
        return w if period is None else where(e.scalar(EveryNth(period)), average, w)
