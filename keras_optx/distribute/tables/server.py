"""A table server: holds shards of tables and of their slots, and runs programs on them."""

import functools
import socket
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_optx import lowering
from keras_optx.distribute.tables import wire
from keras_optx.interface import Rows, backend
from keras_optx.ir.program import Program
from keras_optx.lowering import Job, Target, Visit

_MAX_STEPS = 256


class _JoinedGradient:
    """All workers' rows of one step, joined and sorted once for all its passes."""

    def __init__(self, rows: Rows) -> None:
        self.rows = rows
        self._ordered = None

    def ordered(self, native: lowering.Lowering, target: Target) -> Any:
        if self._ordered is None:
            with native.checked([self.rows], [target]) as checked:
                (self._ordered,) = checked
        return self._ordered


class Shards:
    """The actions that a request may name. One run is served at a time."""

    def __init__(self) -> None:
        self._run: int | None = None
        self._columns: dict[int, tf.Variable] = {}
        self._staged: dict[int, dict[tuple[int, int], Rows]] = {}  # By table, then by (worker, piece).
        self._joined: dict[int, _JoinedGradient] = {}
        self._step = functools.lru_cache(_MAX_STEPS)(self._plan)
        self._staging = threading.Lock()

    def answer(self, message: np.ndarray) -> np.ndarray:
        actions: dict[str, Callable[..., Any]] = {
            action.__name__: action for action in (self.create, self.read, self.write, self.stage, self.run)
        }
        try:
            request = wire.Request.decode(*message)
            with tf.device("CPU:0"):  # Tables are here because they are too large for a GPU.
                reply = [b"", actions[request.action](request, **request.arguments) or b""]
        except Exception as error:  # Whatever a request holds, the server lives on.
            reply = [f"{type(error).__name__}: {error}".encode(errors="replace"), b""]
        return np.array(reply, object)

    def create(self, _: wire.Request, run: int, column: int, shape: list[int], dtype: str, initial: float) -> None:
        if run != self._run:
            self._run, self._columns, self._staged, self._joined = run, {}, {}, {}
            self._step.cache_clear()
        self._columns[column] = tf.Variable(tf.fill(shape, tf.cast(tf.constant(initial, tf.float64), dtype)))

    def read(self, request: wire.Request, column: int) -> bytes:
        return self._column(column).sparse_read(request.rows).numpy().tobytes()

    def write(self, request: wire.Request, column: int) -> None:
        rows = self._rows(request, column)
        self._column(column).scatter_update(tf.IndexedSlices(rows.values, rows.indices))

    def stage(self, request: wire.Request, column: int, worker: int, piece: int) -> None:
        """Keeps part of a worker's gradient for the passes that follow. Its first piece drops the last step's."""
        rows = self._rows(request, column)
        with self._staging:
            kept = {key: old for key, old in self._staged.get(column, {}).items() if piece > 0 or key[0] != worker}
            self._staged[column] = {**kept, (worker, piece): rows}
            self._joined.pop(column, None)

    def run(
        self, _: wire.Request, program: str, columns: list[int], visit: str, mark_column: int, scalars: list[float]
    ) -> bytes:
        is_sparse = Visit(visit) in (Visit.LISTED, Visit.PADDED)
        step = self._step(program, tuple(columns), visit, mark_column)
        norms = step([self._gradient(columns[0])] if is_sparse else [], [tf.constant(x, tf.float64) for x in scalars])
        return np.array(norms or [], np.float64).tobytes()

    def _gradient(self, column: int) -> _JoinedGradient:
        with self._staging:
            if column not in self._joined:
                indices, values = zip(*(rows for _, rows in sorted(self._staged[column].items())), strict=True)
                self._joined[column] = _JoinedGradient(
                    Rows(*(tf.constant(np.concatenate(x)) for x in (indices, values)))
                )
            return self._joined[column]

    def _plan(self, program: str, columns: Sequence[int], visit: str, mark_column: int) -> Any:
        variables = [self._column(column) for column in columns]
        job = Job(Program.from_text(program), [variables], Visit(visit), mark_column)
        target = Target("a shard", tuple(variables[0].shape), variables[0])

        def build(chosen: lowering.Lowering) -> Any:
            run = chosen.lower(job)

            def step(gradients: list[Any], scalars: list[tf.Tensor]) -> Any:
                with chosen.checked(gradients, [target] * len(gradients)) as checked:
                    return run(checked, scalars)

            # This runs on one of the threads that execute graphs, so a graph of the native step could wait for itself.
            if chosen.is_native:
                return lambda gradients, scalars: run([g.ordered(chosen, target) for g in gradients], scalars)
            compiled = chosen.compile(step, variables)
            return lambda gradients, scalars: compiled([g.rows for g in gradients], scalars)

        return lowering.lower(build, variables[:1])

    def _column(self, column: int) -> tf.Variable:
        if column not in self._columns:
            raise LookupError("The table is gone: the server was restarted, or another run has taken it over.")
        return self._columns[column]

    def _rows(self, request: wire.Request, column: int) -> Rows:
        variable = self._column(column)
        values = np.frombuffer(request.values, backend.dtype_of(variable))
        return Rows(request.rows, values.reshape(len(request.rows), *variable.shape[1:]))


def start(host: str, port: int) -> Any:
    """Serves for as long as the result lives."""
    # TensorFlow would share a port that is taken, and crash on an address that is not this machine's.
    socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET).close()
    shards = Shards()

    @tf.function(input_signature=[wire.REQUEST], autograph=False)
    def answer(message: tf.Tensor) -> tf.Tensor:
        return tf.ensure_shape(tf.numpy_function(shards.answer, [message], tf.string), wire.REPLY.shape)

    server = tf.distribute.experimental.rpc.Server.create(
        "grpc", f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
    )
    server.register(wire.METHOD, answer)
    server.start()
    return server, answer
