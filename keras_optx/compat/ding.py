"""DI-engine's optimizers: PyTorch's, with a clip and then an "ignore", which zeroes the gradient.

Both take `grad_clip_type` (`"clip_value"`, `"clip_norm"`, `"clip_momentum"` or `"clip_momentum_norm"`) with
`clip_value`, `clip_coef=5`, `clip_norm_type=2` and `clip_momentum_timestep=100`; and `grad_ignore_type` with
the same names under `ignore_`. `stats()["grad_norm"]` stands in for `get_grad()`.
"""

from collections.abc import Sequence
from typing import Any

from keras_optx import guards
from keras_optx.compat import torch
from keras_optx.compat.translate import without_params
from keras_optx.optimizers import adam, rmsprop
from keras_optx.settings import hyperparameters
from keras_optx.settings.hyperparameters import Choice, check_integer

_KINDS = ("value", "norm", "momentum", "momentum_norm")
_GUARDS: dict[str, Sequence[Any]] = {
    "clip": (guards.ClipValue, guards.ClipNorm, guards.ClipMoment, guards.ClipMomentNorm),
    "ignore": (guards.SkipOnValue, guards.SkipOnNorm, guards.SkipOnMoment, guards.SkipOnMomentNorm),
}


@without_params
def Adam(
    lr: Any = 1e-3,
    betas: Sequence[Any] = (0.9, 0.999),
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    amsgrad: bool = False,
    optim_type: str = "adam",
    **kwargs: Any,
) -> adam.Adam:
    factory = torch.AdamW if Choice("adam", "adamw").check(optim_type, "optim_type") == "adamw" else torch.Adam
    decay = adam.Adam.beta_2.check(torch.moments(betas, eps)["beta_2"].value, "betas[1]")
    return factory(lr, betas, eps, weight_decay, amsgrad, **_with_guards(kwargs, decay, bias_correction=True))


@without_params
def RMSprop(
    lr: Any = 1e-2,
    alpha: Any = 0.99,
    eps: Any = 1e-8,
    weight_decay: Any = 0,
    momentum: Any = 0,
    centered: bool = False,
    **kwargs: Any,
) -> rmsprop.RMSprop:
    kwargs = _with_guards(kwargs, rmsprop.RMSprop.rho.check(alpha, "alpha"), bias_correction=False)
    return torch.RMSprop(lr, alpha, eps, weight_decay, momentum, centered, **kwargs)


def _with_guards(given: dict[str, Any], decay: Any, bias_correction: bool) -> dict[str, Any]:
    if given.pop("grad_norm_type", None) is not None:
        raise ValueError("Argument `grad_norm_type` may only be None.")
    found = [_guard(given, action, {"decay": decay, "bias_correction": bias_correction}) for action in _GUARDS]
    own = [guard for guard in found if guard is not None]
    return {"track_grad_norm": True, **given, "guards": [*own, *given.get("guards", ())]}


def _guard(given: dict[str, Any], action: str, average: dict[str, Any]) -> guards.Guard | None:
    def take(name: str, default: Any) -> tuple[Any, str]:
        return hyperparameters.deserialize(given.pop(name, default)), name

    chosen, limit = take(f"grad_{action}_type", None), take(f"{action}_value", None)
    factor, order = take(f"{action}_coef", 5), take(f"{action}_norm_type", 2)
    timestep = take(f"{action}_momentum_timestep", 100)
    if chosen[0] is None:
        return None
    kind = Choice(*(f"{action}_{kind}" for kind in _KINDS)).check(*chosen).removeprefix(f"{action}_")
    arguments: dict[str, Any] = {"mode": "gradient"} if action == "ignore" else {}
    if kind.endswith("norm"):
        arguments["order"] = guards.ClipNorm.order.check(*order)
    if kind.startswith("momentum"):
        after = check_integer(*timestep, 0) + (kind == "momentum_norm")
        arguments.update(average, factor=guards.ClipMoment.factor.check(*factor), after=after)
    else:
        arguments["limit"] = guards.ClipNorm.limit.check(*limit)
    return _GUARDS[action][_KINDS.index(kind)](**arguments)
