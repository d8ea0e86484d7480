"""The keywords that every optimizer takes, as type checkers see them. `Optimizer` describes each."""

from collections.abc import Sequence
from typing import Any, TypedDict

from keras_optx.guards import Guard
from keras_optx.settings.groups import Group


class Shared(TypedDict, total=False):
    l2: Any
    weight_decay_mode: str
    update_scale: Any
    gradient_scale: Any
    lr_multiplier: Any
    lazy: bool
    groups: Sequence[Group]
    guards: Sequence[Guard]
    track_grad_norm: bool
    manual_accumulation: bool
    broadcast_every: int | None
    slot_dtype: str | None
    seed: int
    shard_state: bool
    cautious: bool
    cautious_weight_decay: bool
    ema_warmup: bool
    release_gradients: bool
    track_variables: bool
