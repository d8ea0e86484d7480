"""The global generators of random numbers, and a record of their states."""

import json
import random
import sys
import zlib
from typing import Any

import numpy as np

from keras_optx.interface import backend

States = dict[str, Any]  # By the name of each generator. A state may also be given as its JSON.


def _as_json(state: Any) -> str:
    return state if isinstance(state, str) else json.dumps(state, default=np.ndarray.tolist)


class Generators:
    """The global random generators of Python, NumPy and PyTorch, and any that a `DataLoader` was given."""

    def __init__(self) -> None:
        self.of_loader: list[Any] = []
        self._as_set: States = {}

    def states(self) -> States:
        states = {"python": random.getstate(), "numpy": np.random.get_state()}
        if torch := sys.modules.get("torch"):  # On any backend, since a `DataLoader` draws from it.
            on_gpus = torch.cuda.get_rng_state_all() if torch.cuda.is_initialized() else []
            states["torch"] = [state.numpy() for state in (torch.get_rng_state(), *on_gpus)]
        return states | {"loader": [generator.get_state().numpy() for generator in self.of_loader]}

    def numpy_has_moved_from(self, states: States) -> bool:
        return _as_json(np.random.get_state()) != _as_json(states["numpy"])

    def set(self, states: States, unless_drawn_from: bool = False) -> None:
        """Sets the generators. With `unless_drawn_from`, any that was used since it was last set is left alone."""
        for name, now in self.states().items():
            # PyTorch's iterator draws a seed for any kind of data, and does so on the main thread.
            is_shared = unless_drawn_from and name != backend.name
            is_in_use = is_shared and _as_json(now) != self._as_set.get(name)
            if name in states and not is_in_use:
                self._as_set[name] = _as_json(states[name])
                if self._as_set[name] != _as_json(now):
                    self._set_one(name, json.loads(self._as_set[name]))
            elif not is_shared:
                self._as_set[name] = _as_json(now)

    def _set_one(self, name: str, state: Any) -> None:
        if name == "python":
            random.setstate((state[0], tuple(state[1]), state[2]))
        elif name == "numpy":
            np.random.set_state(state)
        elif name == "torch":
            torch = sys.modules["torch"]
            on_host, *on_gpus = (torch.from_numpy(np.array(own, np.uint8)) for own in state)
            torch.set_rng_state(on_host)
            torch.cuda.set_rng_state_all(on_gpus[: torch.cuda.device_count()])
        else:
            for generator, own in zip(self.of_loader, state, strict=False):
                generator.set_state(generator.get_state().new_tensor(own))


class Journal:
    """The generators' states at moments of every epoch. Most hardly change, so it stays small."""

    def __init__(self, packed: np.ndarray | None) -> None:
        self._compressor, self._compressed = zlib.compressobj(), bytearray()
        self._latest: dict[str, str] = {}
        if packed is not None:
            self._compressed += self._compressor.compress(zlib.decompress(packed.tobytes()))

    def note(self, epoch: int, moment: str, states: States) -> None:
        if states:
            now = {name: _as_json(state) for name, state in states.items()}
            changes = {name: state for name, state in now.items() if state != self._latest.get(name)}
            self._compressed += self._compressor.compress(f"{json.dumps([epoch, moment, changes])}\n".encode())
            self._latest = now

    def packed(self) -> np.ndarray:
        return np.frombuffer(self._compressed + self._compressor.copy().flush(), np.uint8)

    def read(self) -> dict[tuple[int, str], States]:
        """The states by epoch and moment."""
        moments: dict[tuple[int, str], States] = {}
        states: States = {}
        for line in zlib.decompress(self.packed().tobytes()).splitlines():
            epoch, moment, changes = json.loads(line)
            moments[epoch, moment] = states = states | changes
        return moments
