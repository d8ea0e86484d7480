"""What workers and table servers say to each other."""

import json
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

VERSION = 1
METHOD = "keras_optx"
REQUEST = tf.TensorSpec([3], tf.string)  # JSON, row numbers, row values.
REPLY = tf.TensorSpec([2], tf.string)  # An error message, or else data.

# TensorFlow's RPC server takes requests of up to 4 MiB.
BYTES_PER_REQUEST = 3 << 20
MAX_WIDTH = 1 << 18


class Request(NamedTuple):
    action: str
    arguments: dict[str, Any]
    rows: np.ndarray = np.zeros(0, np.int64)
    values: bytes = b""

    def encode(self) -> list[bytes]:
        header = json.dumps([VERSION, self.action, self.arguments])
        return [header.encode(), self.rows.astype(np.int64, copy=False).tobytes(), self.values]

    @classmethod
    def decode(cls, header: bytes, rows: bytes, values: bytes) -> "Request":
        version, action, arguments = json.loads(header)
        if version != VERSION:
            raise ValueError("The worker and the server run releases of keras-optx that do not understand each other.")
        return cls(action, arguments, np.frombuffer(rows, np.int64), values)


def split_address(address: Any) -> tuple[str, int]:
    host, _, port = address.rpartition(":") if isinstance(address, str) else ("", "", "")
    if not host or not port.isdecimal() or not 0 < int(port) < 1 << 16:
        raise ValueError(f'A server\'s address must look like "host:port". Received: {address!r}')
    return host, int(port)
