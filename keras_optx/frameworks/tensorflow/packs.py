"""The handles of many slots as one tensor, since a function spends microseconds on each argument of each call.

TensorFlow orders a function's operations by the handles that they take, and saves only those that it can make again.
So this also tells it what a pack stands for, through its private hooks.
"""

import weakref
from collections.abc import Iterable, Sequence
from typing import Any

import tensorflow as tf

from keras_optx.frameworks.tensorflow.internals import FOR_PACKS
from keras_optx.interface.types import Variable

_by_handle: "weakref.WeakValueDictionary[int, Pack]" = weakref.WeakValueDictionary()
_KEPT_ON = "_keras_optx_packs"


class Pack(tf.saved_model.experimental.TrackableResource):
    def __init__(self, slots: Sequence[Variable]) -> None:
        super().__init__()
        self.slots = tuple(slots)
        with tf.init_scope():
            _by_handle[id(self.resource_handle)] = self

    def _create_resource(self) -> tf.Tensor:
        return _stacked([slot.value.handle for slot in self.slots])

    def _deserialization_dependencies(self, children: Any) -> dict[str, Any]:
        return super()._deserialization_dependencies(children) | {f"slot_{i}": s for i, s in enumerate(self.slots)}

    def _export_to_saved_model_graph(self, object_map: Any, tensor_map: Any, **_: Any) -> list[tf.Tensor]:
        object_map[self] = self
        tensor_map[self.resource_handle] = _stacked([tensor_map[slot.value.handle] for slot in self.slots])
        return [self.resource_handle]


class _Packs(dict[tuple[int, ...], Pack]):
    def __reduce__(self) -> tuple[Any, ...]:
        """Leaves the packs out when the variable that holds them is copied or pickled."""
        return _Packs, ()


def _stacked(handles: list[tf.Tensor]) -> tf.Tensor:
    """The reshape drops what is known of the variables, for which a loader would take the vector to be one handle."""
    return tf.raw_ops.Reshape(tensor=tf.raw_ops.Pack(values=handles), shape=[len(handles)])


def packed(slots: Sequence[Variable]) -> tf.Tensor:
    """The slots' handles as one tensor, which lives as long as the first slot."""
    packs, key = slots[0].__dict__.setdefault(_KEPT_ON, _Packs()), tuple(map(id, slots))
    if key not in packs:
        packs[key] = Pack(slots)
    return packs[key].resource_handle


def packs_of(variables: Iterable[Variable]) -> list[Pack]:
    return [pack for variable in variables for pack in vars(variable).get(_KEPT_ON, {}).values()]


def _origins(graph: Any) -> list[tuple[tf.Tensor, int]]:
    """Each placeholder of a function, with the id of the eager tensor that it captures."""
    outer = getattr(graph, "outer_graph", None)
    further = {id(placeholder): origin for placeholder, origin in _origins(outer)} if outer else {}
    return [(inner, further.get(id(given), id(given))) for given, inner in getattr(graph, "captures", ())]


def _write_what_is_packed(operation: Any, reads: Any, writes: Any) -> bool:
    """Whatever writes a pack counts as writing those of its slots that the function also uses one by one."""
    vectors = {id(handle) for handle in writes if handle.shape.rank == 1}
    origins = _origins(operation.graph) if vectors else []
    packs = [_by_handle[origin] for handle, origin in origins if id(handle) in vectors and origin in _by_handle]
    members = {id(slot.value.handle) for pack in packs for slot in pack.slots}
    missing = [handle for handle, origin in origins if origin in members and handle not in writes]
    writes.update(missing)
    return bool(missing)


if not FOR_PACKS.absence:
    FOR_PACKS.add_resolver(_write_what_is_packed)
