"""The stages that every optimizer has."""

import math

from keras_optx.ir import expression as e
from keras_optx.ir.expression import Value, where
from keras_optx.ir.slots import SlotSpec
from keras_optx.settings.hyperparameters import Choice, ClipLimit, Flag, Number, Period, declared_settings
from keras_optx.step.rule import Hyperparameters, Slots
from keras_optx.step.scalars import EveryNth
from keras_optx.step.stage import GradientStage, UpdateStage
from keras_optx.step.watch import Watch


class Clips(GradientStage):
    """Keras's three."""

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


class WeightDecay(UpdateStage):
    weight_decay = Number(off=0.0, traced_when_off=True)
    weight_decay_mode = Choice("scaled", "absolute")

    @staticmethod
    def weight_for_rule(w: Value, state: Slots, h: Hyperparameters) -> Value:
        return w if (decay := _decay(w, h)) is None else w - decay

    @staticmethod
    def after_rule(step: Value, g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        return step if (decay := _decay(w, h)) is None else decay + step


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

    @staticmethod
    def after_update(w: Value, state: Slots, h: Hyperparameters) -> Value:
        if not h.use_ema:
            return w
        average = state.average = where(h.t == 1, w, h.ema_momentum * state.average + (1 - h.ema_momentum) * w)
        period = h.ema_overwrite_frequency
        return w if period is None else where(e.scalar(EveryNth(period)), average, w)
