"""Runs programs in our TensorFlow ops."""

import contextlib
import functools
from collections.abc import Iterator, Sequence
from typing import Any

import tensorflow as tf

from keras_optx.backends import Rows, Tensor, Variable
from keras_optx.backends.tensorflow import graphs, replicas
from keras_optx.backends.tensorflow.backend import TensorFlowBackend
from keras_optx.backends.types import StepFunction
from keras_optx.lowering.job import Job, OrderedRows, Runner, Target, Visit
from keras_optx.lowering.native import NativeLowering
from keras_optx.native import gpu_verdict, tf_cluster, tf_library

_backend = TensorFlowBackend()


class TensorFlowLowering(NativeLowering):
    remark = "; xla under jit_compile=True"
    library = staticmethod(tf_library.library)

    def __init__(self, device: str) -> None:
        self._device = device
        self._library = tf_library.load()
        if _backend.is_asynchronous():
            tf_cluster.require_ops(self._library, [*replicas.tasks("ps"), *replicas.tasks("worker")])
        spec = tf.DeviceSpec.from_string(device)
        self._on_gpu = spec.device_type == "GPU"
        self.name = "native-cuda" if self._on_gpu else "native-cpu"
        gpus = _visible_gpus() if self._on_gpu else {}
        self._architectures = set(gpus.values())
        if gpus:
            setup = [*gpus, tf_library.library().key.hex()]
            index = spec.device_index or 0
            gpu_verdict.require("tensorflow", f"gpu:{index}", cuda_ordinal(index), min(self._architectures), setup)

    @staticmethod
    def obstacle_in_context() -> str | None:
        return "XLA cannot compile a custom op; use `jit_compile=False`" if _backend.in_xla() else None

    @staticmethod
    def placement(variables: Sequence[Variable]) -> str | None:
        device = variables[0].device
        kind = tf.DeviceSpec.from_string(device).device_type
        is_known = kind == "CPU" or (kind == "GPU" and tf.test.is_built_with_cuda() and _visible_gpus())
        return device if is_known else None

    @classmethod
    def on(cls, device: str) -> "TensorFlowLowering":
        return cls(device)

    def lower_elementwise(self, job: Job) -> Runner:
        program = job.program
        self._library.add_kernel(program, self._architectures)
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

    def compile(self, step: StepFunction, variables: Sequence[Variable]) -> StepFunction:
        return graphs.traced_once_repeated(step, on_cpu=not self._on_gpu)

    @contextlib.contextmanager
    def checked(self, gradients: Sequence[Any], targets: Sequence[Target]) -> Iterator[list[Any]]:
        checked = list(gradients)
        sparse = [i for i, g in enumerate(gradients) if isinstance(g, Rows)]
        orders = self._order([gradients[i] for i in sparse], [targets[i] for i in sparse]) if sparse else []
        for i, order in zip(sparse, orders, strict=True):
            checked[i] = OrderedRows(order, gradients[i].values)
        if tf.executing_eagerly():
            yield checked
            return
        checks = [*orders, *(g for g in gradients if not isinstance(g, Rows) and _is_shape_check(g))]
        with tf.control_dependencies(checks):
            yield checked

    def _order(self, gradients: Sequence[Rows], targets: Sequence[Target]) -> Sequence[Tensor]:
        with tf.device(self._device):
            if self._on_gpu:
                return [sort_rows(gradient.indices) for gradient in gradients]
            return self._library.ops.OptxOrderRows(
                indices=[gradient.indices for gradient in gradients],
                values=[gradient.values for gradient in gradients],
                table_count=len(gradients),
                table_shapes=[target.shape for target in targets],
                table_names=[target.name for target in targets],
            )


def sort_rows(indices: Tensor) -> Tensor:
    """With TensorFlow's own sort, which runs on a GPU."""
    indices = tf.cast(indices, tf.int64)
    # A negative row is dropped whatever its value, and the sort's arithmetic must not overflow.
    indices = tf.clip_by_value(indices, -1, 1 << 62)
    positions = tf.cast(tf.argsort(indices, stable=True), tf.int64)
    return tf.stack([tf.gather(indices, positions), positions])


def cuda_ordinal(index: int) -> int:
    """Of a logical GPU, which `set_visible_devices` renumbers, and of which one card can hold several."""
    cards = tf.config.get_visible_devices("GPU")
    logical = [card for card in cards for _ in tf.config.get_logical_device_configuration(card) or [None]]
    return int(logical[min(index, len(logical) - 1)].name.rpartition(":")[2])  # Another host may have more.


@functools.cache
def _visible_gpus() -> dict[str, int]:
    """The architecture of each model of CUDA GPU."""
    details = map(tf.config.experimental.get_device_details, tf.config.get_visible_devices("GPU"))
    known = [(gpu.get("device_name", ""), gpu["compute_capability"]) for gpu in details if "compute_capability" in gpu]
    return {name: 10 * major + minor for name, (major, minor) in known}


def _is_shape_check(gradient: Tensor) -> bool:
    return tf.is_symbolic_tensor(gradient) and gradient.op.type == "EnsureShape"
