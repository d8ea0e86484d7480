"""Runs programs in our TensorFlow ops."""

import contextlib
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf

from keras_optx.backends import Rows, Tensor, Variable
from keras_optx.backends.tensorflow import TensorFlowBackend
from keras_optx.lowering.job import Job, Lowering, Runner, Target, Visit
from keras_optx.native import tf_library

_backend = TensorFlowBackend()


class _OrderedRows(NamedTuple):
    order: Tensor
    values: Tensor


class TensorFlowLowering(Lowering):
    name = "native-cpu"

    def __init__(self) -> None:
        self._library = tf_library.load()

    @staticmethod
    def obstacle_in_context() -> str | None:
        return "XLA cannot compile a custom op; use `jit_compile=False`" if _backend.in_xla() else None

    @staticmethod
    def obstacle_in_variables(variables: Sequence[Variable]) -> str | None:
        devices = {_backend.resource(variable).device for variable in variables}
        if len(devices) > 1 or tf.DeviceSpec.from_string(devices.pop()).device_type not in ("CPU", None):
            return "the variables are not all on one CPU"
        return None

    def lower(self, job: Job) -> Runner:
        program = job.program
        self._library.add_kernel(program)
        handles = [_backend.resource(column).handle for columns in job.columns for column in columns]
        is_sparse = job.visit in (Visit.LISTED, Visit.PADDED)

        def run(gradients: Sequence[Any], scalars: Sequence[Tensor]) -> Sequence[Tensor]:
            gradients = gradients if program.reads_gradient else []
            norms = self._library.ops.OptxPass(
                columns=handles,
                gradients=[g.values for g in gradients] if is_sparse else gradients,
                orders=[g.order for g in gradients] if is_sparse else [],
                scalars=scalars,
                program=program.text,
                visit=job.visit.value,
                mark_column=job.mark_column,
                first=job.first,
            )
            if not program.norms:
                return []
            norms.set_shape([len(program.norms), len(job.columns)])
            return tf.unstack(norms)

        return run

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        checked = list(gradients)
        sparse = [i for i, g in enumerate(gradients) if isinstance(g, Rows)]
        checks = []
        if sparse:
            orders = self._library.ops.OptxOrderRows(
                indices=[gradients[i].indices for i in sparse],
                values=[gradients[i].values for i in sparse],
                table_count=len(sparse),
                table_shapes=[targets[i].shape for i in sparse],
                table_names=[targets[i].name for i in sparse],
            )
            for i, order in zip(sparse, orders, strict=True):
                checked[i] = _OrderedRows(order, gradients[i].values)
            checks.append(orders[0])
        if tf.executing_eagerly():
            yield checked
            return
        checks += [g for g in gradients if not isinstance(g, Rows) and _is_shape_check(g)]
        with tf.control_dependencies(checks):
            yield checked


def _is_shape_check(gradient: Tensor) -> bool:
    return tf.is_symbolic_tensor(gradient) and gradient.op.type == "EnsureShape"
