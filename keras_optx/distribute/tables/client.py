"""A worker's connections to the table servers. Row `r` of a table is row `r // n` of server `r % n`."""

import math
import secrets
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from keras_optx.distribute.tables import wire

_THIS_RUN = secrets.randbits(62)


class TableServerError(RuntimeError):
    """A table server did not answer in time, or refused a request. The message names it."""


class Servers:
    def __init__(self, addresses: Sequence[str], timeout: float) -> None:
        self._addresses = addresses
        self._timeout_ms = math.ceil(1000 * timeout)
        self._clients = [self._connect(index) for index in range(len(addresses))]

    def __len__(self) -> int:
        return len(self._addresses)

    def create(self, column: int, shape: Sequence[int], dtype: str, initial: float) -> None:
        shared = {"run": _THIS_RUN, "column": column, "dtype": dtype, "initial": initial}
        shapes = [[len(range(index, shape[0], len(self))), *shape[1:]] for index in range(len(self))]
        self._ask([(index, wire.Request("create", {**shared, "shape": own})) for index, own in enumerate(shapes)])

    def read(self, column: int, rows: np.ndarray, row_shape: Sequence[int], dtype: str) -> np.ndarray:
        values = np.empty((len(rows), *row_shape), dtype)
        pieces = list(self._pieces(rows, values))
        requests = [(i, wire.Request("read", {"column": column}, rows[at] // len(self))) for i, _, at in pieces]
        for (_, _, at), reply in zip(pieces, self._ask(requests), strict=True):
            values[at] = np.frombuffer(reply, dtype).reshape(len(at), *row_shape)
        return values

    def write(self, column: int, rows: np.ndarray, values: np.ndarray) -> None:
        pieces = self._pieces(rows, values)
        self._ask([(i, self._sending("write", rows[at], values[at], column=column)) for i, _, at in pieces])

    def stage(self, column: int, worker: int, rows: np.ndarray, values: np.ndarray) -> None:
        pieces = list(self._pieces(rows, values))
        for wave in ([p for p in pieces if p[1] == 0], [p for p in pieces if p[1] > 0]):  # The first piece clears.
            self._ask(
                [
                    (i, self._sending("stage", rows[at], values[at], column=column, worker=worker, piece=piece))
                    for i, piece, at in wave
                ]
            )

    def run(self, **arguments: Any) -> np.ndarray:
        """Runs a program on every shard, and returns its norms as `[norm, shard]`."""
        replies = self._ask([(index, wire.Request("run", arguments)) for index in range(len(self))])
        return np.stack([np.frombuffer(reply, np.float64) for reply in replies], axis=1)

    def _sending(self, action: str, rows: np.ndarray, values: np.ndarray, **arguments: Any) -> wire.Request:
        return wire.Request(action, arguments, rows // len(self), values.tobytes())

    def _pieces(self, rows: np.ndarray, values: np.ndarray) -> Iterator[tuple[int, int, np.ndarray]]:
        """For each request: its server, its number among that server's, and the positions of its rows."""
        most = wire.BYTES_PER_REQUEST // (8 + math.prod(values.shape[1:]) * values.itemsize)
        owners = rows % len(self)
        for index in range(len(self)):
            own = np.flatnonzero(owners == index)
            for piece, start in enumerate(range(0, max(len(own), 1), most)):
                yield index, piece, own[start : start + most]

    def _connect(self, index: int) -> Any:
        try:
            name = f"keras_optx_{secrets.token_hex(8)}"
            return tf.distribute.experimental.rpc.Client.create("grpc", self._addresses[index], name, self._timeout_ms)
        except tf.errors.OpError as error:
            raise self._failure(index, "did not answer", error.message) from None

    def _ask(self, requests: Sequence[tuple[int, wire.Request]]) -> list[bytes]:
        """Sends all the requests before it waits for any answer."""
        with tf.device("CPU:0"):
            futures = [
                self._clients[index].call(wire.METHOD, [tf.constant(request.encode())], wire.REPLY, self._timeout_ms)
                for index, request in requests
            ]
            replies = []
            for (index, _), future in zip(requests, futures, strict=True):
                code, message = future.get_error()
                if code.numpy():
                    raise self._failure(index, "did not answer", message.numpy().decode(errors="replace"))
                refusal, reply = future.get_value().numpy()
                if refusal:
                    raise self._failure(index, "refused a request", refusal.decode(errors="replace"))
                replies.append(reply)
        return replies

    def _failure(self, index: int, what: str, cause: str) -> TableServerError:
        return TableServerError(f"Table server {index}, at {self._addresses[index]}, {what}. {cause}")
