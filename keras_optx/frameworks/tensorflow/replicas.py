"""`tf.distribute`: which copies of a variable a step writes, and what the replicas tell each other.

Replicas meet once, and one step then serves them all, so they cannot decide differently.
"""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_optx.frameworks.tensorflow import internals
from keras_optx.interface.types import Copies, Rows

_SUPPORTED = (
    tf.distribute.OneDeviceStrategy,
    tf.distribute.MirroredStrategy,
    tf.distribute.MultiWorkerMirroredStrategy,
    tf.distribute.experimental.CentralStorageStrategy,
    tf.distribute.ParameterServerStrategy,
)
# Up to this size, copying a tensor into a pack costs less than a collective of its own.
_MOST_ELEMENTS_PACKED = 1 << 16


def check(own: tf.Variable, variables: Sequence[tf.Variable]) -> None:
    """Raises unless the optimizer that has `own` can train `variables` rightly under the current strategy."""
    strategy = tf.distribute.get_strategy() if tf.distribute.has_strategy() else None
    if strategy and not isinstance(strategy, _SUPPORTED):
        names = ", ".join(cls.__name__ for cls in _SUPPORTED)
        raise NotImplementedError(f"keras-optx runs under {names}, and not under {type(strategy).__name__}.")
    mirrors = isinstance(strategy, tf.distribute.MirroredStrategy | tf.distribute.MultiWorkerMirroredStrategy)
    may_hold_once = isinstance(strategy, tf.distribute.MirroredStrategy) and _can_meet()
    for variable in (own, *variables):
        if is_mirrored(variable):
            fits = variable.distribute_strategy is strategy
        elif is_asynchronous():
            fits = tf.DeviceSpec.from_string(variable.device).job == "ps"
        else:
            fits = not mirrors or (may_hold_once and variable is not own)
        if not fits:
            raise ValueError(
                f"Variable '{variable.name}' is not of the current strategy. Create the model and the optimizer "
                "in the same `strategy.scope()`, and step inside `strategy.run`."
            )


def is_asynchronous() -> bool:
    return isinstance(tf.distribute.get_strategy(), tf.distribute.ParameterServerStrategy)


def tasks(job: str) -> list[str]:
    """The tasks of one job, in the cluster that this process is connected to."""
    with tf.init_scope():
        devices = [tf.DeviceSpec.from_string(device.name) for device in tf.config.list_logical_devices("CPU")]
    return [f"/job:{job}/task:{index}" for index in sorted({device.task for device in devices if device.job == job})]


def is_mirrored(variable: tf.Variable) -> bool:
    return isinstance(variable, tf.distribute.DistributedValues)


def count() -> int:
    """How many replicas step together, on all workers."""
    return tf.distribute.get_strategy().num_replicas_in_sync


def context() -> Any:
    """The replica's context, inside `strategy.run`."""
    return tf.distribute.get_replica_context() if tf.distribute.has_strategy() else None


def copies(variable: tf.Variable) -> Sequence[tf.Variable]:
    """The plain variables that a step here writes: inside `strategy.run` one, and outside it all of this worker's."""
    if is_mirrored(variable):
        return (internals.own_copy(variable),) if context() else variable.values
    return (internals.unwrapped(variable),)


def shares(variable: tf.Variable) -> int:
    strategy = internals.strategy_of(variable) or tf.distribute.get_strategy()
    is_alone = strategy.num_replicas_in_sync == 1 and not isinstance(strategy, tf.distribute.ParameterServerStrategy)
    if not (is_alone or isinstance(strategy, tf.distribute.MirroredStrategy)):
        raise NotImplementedError(
            f"On TensorFlow, `shard_state=True` needs `MirroredStrategy`, and this is {type(strategy).__name__}."
        )
    return len(variable.values) if is_mirrored(variable) else 1


def _can_meet() -> bool:
    """Whether the replicas can share one step. Under XLA on GPUs, each is compiled apart."""
    return not tf.__internal__.distribute.strategy_supports_no_merge_call()


def once(action: Callable[[], Any]) -> None:
    """Runs `action` once on behalf of this worker's replicas, which must all call this."""
    if replica := context():
        replica.merge_call(lambda _: (action(), None)[1])
    else:
        action()


@dataclasses.dataclass(eq=False)
class _Parcel:
    """Keeps `merge_call` from regrouping what it holds."""

    gradients: list[Any]


def together(step: Callable[[list[Any]], None], gradients: list[Any]) -> None:
    """Calls `step` once for this worker's replicas. If there are several in all, each gradient is `Copies`."""
    if tf.distribute.in_cross_replica_context():
        raise ValueError("Under a strategy, an optimizer steps inside `strategy.run`.")

    def step_all(strategy: tf.distribute.Strategy, parcels: Any) -> None:
        each = [parcel.gradients for parcel in strategy.experimental_local_results(parcels)]
        step([Copies(own) for own in zip(*each, strict=True)])

    if count() == 1:
        step(gradients)
    elif _can_meet():
        context().merge_call(step_all, (_Parcel(gradients),))
    else:
        step([Copies([gradient]) for gradient in gradients])


def summed(values: Sequence[Copies]) -> list[Copies]:
    """Every replica's copy of the sums over all replicas. Sparse rows are gathered, not added."""
    packs: dict[Any, list[int]] = {}
    for i, (first, *_) in enumerate(values):
        is_small = not isinstance(first, Rows) and first.shape.num_elements() <= _MOST_ELEMENTS_PACKED
        packs.setdefault(first.dtype.name if is_small else i, []).append(i)
    results: dict[int, Copies] = {}
    for pack in packs.values():
        for i, totals in zip(pack, _all_reduce([list(map(_as_sent, values[i])) for i in pack]), strict=True):
            results[i] = Copies(_as_received(total, values[i][0]) for total in totals)
    return [results[i] for i in range(len(values))]


def _as_sent(value: Any) -> Any:
    return tf.IndexedSlices(value.values, tf.cast(value.indices, tf.int64)) if isinstance(value, Rows) else value


def _as_received(total: Any, own: Any) -> Any:
    if isinstance(own, Rows):
        return Rows(total.indices, tf.reshape(total.values, [tf.size(total.indices), *own.values.shape[1:]]))
    total.set_shape(own.shape)
    return total


def _all_reduce(values: Sequence[Sequence[Any]]) -> list[Sequence[Any]]:
    """Sums the values over the replicas in one call, whose tensors the strategy packs into one."""
    if replica := context():
        return [(total,) for total in replica.all_reduce("SUM", [own for (own,) in values])]
    strategy = tf.distribute.get_strategy()
    totals = strategy.extended.batch_reduce_to("SUM", [(value, value) for value in map(_on_replicas, values)])
    return [strategy.experimental_local_results(total) for total in totals]


def _on_replicas(values: Sequence[Any]) -> Any:
    """A collective runs where its input is, and a gradient may be anywhere: a constant, say, or beside a table."""
    placed = []
    for device, value in zip(tf.distribute.get_strategy().extended.worker_devices, values, strict=True):
        with tf.device(device):
            placed.append(tf.nest.map_structure(tf.identity, value, expand_composites=True))
    return internals.FOR_STRATEGIES.PerReplica(placed)


def joined(gradient: Copies) -> Rows:
    """The rows of this worker's replicas, one after the other."""
    indices, values = zip(*gradient, strict=True)
    return Rows(tf.concat(indices, 0), tf.concat(values, 0))


def is_first_worker() -> bool:
    return not tf.distribute.has_strategy() or tf.distribute.get_strategy().extended.should_checkpoint


def from_first(values: Sequence[tf.Tensor]) -> list[Copies]:
    """The first replica's `values`, for every replica. No worker has them until all have got this far."""
    if count() == 1:
        return [Copies([value]) for value in values]
    if replica := context():
        is_first = tf.equal(replica.replica_id_in_sync_group, 0)
        return summed([Copies([tf.where(is_first, value, tf.zeros_like(value))]) for value in values])
    return summed([padded_with_zeros([value if is_first_worker() else tf.zeros_like(value)]) for value in values])


def padded_with_zeros(values: Sequence[tf.Tensor]) -> Copies:
    """The contributions to a sum, if only the first of this worker's replicas have any."""
    replicas_here = 1 if context() else len(tf.distribute.get_strategy().extended.worker_devices)
    return Copies([*values, *[tf.zeros_like(values[0])] * (replicas_here - len(values))])


def broadcast(variables: Sequence[tf.Variable]) -> None:
    """Gives every copy of mirrored variables the first replica's value. What each keeps for itself is left."""
    alike = [v for v in variables if v.synchronization != tf.VariableSynchronization.ON_READ]
    if alike:
        with scope_of(alike[0]):
            for variable, values in zip(alike, from_first([copies(v)[0].read_value() for v in alike]), strict=True):
                for copy, value in zip(copies(variable), values, strict=True):
                    copy.assign(value, read_value=False)


def scope_of(variable: tf.Variable) -> Any:
    """The scope of the variable's strategy, unless there is none or we are in it."""
    strategy = internals.strategy_of(variable)
    return strategy.scope() if strategy and not tf.distribute.has_strategy() else contextlib.nullcontext()


@contextlib.contextmanager
def held_once(device: str = "CPU:0") -> Iterator[None]:
    """A scope whose new variables have one copy, on `device`, though the strategy around it mirrors the rest."""
    with tf.variable_creator_scope(internals.create_undistributed), tf.device(device):
        yield


@contextlib.contextmanager
def beside(variable: tf.Variable, owner: int | None = None) -> Iterator[None]:
    """A scope whose new variables are held as `variable` is, or as that one copy of it."""
    with scope_of(variable):
        strategy = tf.distribute.get_strategy()
        variable = variable if owner is None else variable.values[owner]
        is_apart = isinstance(strategy, tf.distribute.MirroredStrategy) and not is_mirrored(variable)
        with held_once(variable.device) if is_apart else strategy.extended.colocate_vars_with(variable):
            yield
