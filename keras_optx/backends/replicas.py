"""`tf.distribute` on one host: gradients are summed first, and each replica then takes the same fused step."""

from collections.abc import Callable, Sequence
from typing import Any

import tensorflow as tf

_SUPPORTED = (tf.distribute.OneDeviceStrategy, tf.distribute.MirroredStrategy)


def check(variables: Sequence[tf.Variable]) -> None:
    """Raises unless these variables can be trained rightly under the current strategy."""
    strategy = tf.distribute.get_strategy()
    if tf.distribute.has_strategy() and not isinstance(strategy, _SUPPORTED):
        names = " and ".join(cls.__name__ for cls in _SUPPORTED)
        raise NotImplementedError(f"keras-optx runs under {names}, and not under {type(strategy).__name__}.")
    is_mirrored = isinstance(strategy, tf.distribute.MirroredStrategy)
    for variable in variables:
        if _strategy_of(variable) is not (strategy if is_mirrored else None):
            raise ValueError(
                f"Variable '{variable.name}' is not of the current strategy. Create the model and the optimizer "
                "in the same `strategy.scope()`, and step inside `strategy.run`."
            )


def _strategy_of(variable: tf.Variable) -> tf.distribute.Strategy | None:
    return getattr(variable, "distribute_strategy", None)


def scope_of(variable: tf.Variable) -> Any:
    """The scope in which to make a variable that is distributed as this one is, if it is and we are not in it."""
    strategy = _strategy_of(variable)
    return strategy.scope() if strategy and not tf.distribute.has_strategy() else None


def context() -> Any:
    """The replica's context, inside `strategy.run`."""
    return tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None


def component(variable: tf.Variable) -> tf.Variable:
    """Inside `strategy.run`, this replica's copy."""
    return variable._get() if hasattr(variable, "_get") and context() else variable


def once(action: Callable[[], Any]) -> None:
    """Runs `action` once on behalf of all replicas, which must all call this."""
    if replica := context():
        replica.merge_call(lambda _: (action(), None)[1])
    else:
        action()


def summed(gradients: Sequence[Any]) -> list[Any]:
    """The sums over the replicas, in one packed all-reduce."""
    if tf.distribute.in_cross_replica_context():
        raise ValueError("Under a strategy, an optimizer steps inside `strategy.run`.")
    replica = context()
    if replica is None or replica.num_replicas_in_sync == 1 or not gradients:
        return list(gradients)
    return replica.all_reduce("SUM", list(gradients))
