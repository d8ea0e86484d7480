"""What a resumed run has to know about each kind of data that `fit` takes."""

# ruff: noqa: SLF001

import collections
import contextlib
import inspect
import multiprocessing
import random
import sys
from collections.abc import Iterator
from typing import Any

import keras
import numpy as np

from keras_optx.data import holdings, tf_graphs
from keras_optx.interface import system
from keras_optx.interface.overriding import overriding

_SEED_ALL = "Call `keras.utils.set_random_seed` before you create the data."


class DataSource:
    """Arrays, and the base of the other kinds of data."""

    changes_between_epochs = False  # In its `on_epoch_end`, which Keras calls even if the pass is not over.
    end_leaves_a_trace = False  # Whether reaching the end of a pass can change the next one.

    def __init__(self, data: Any, is_read_by_a_thread: bool) -> None:
        self.data, self.is_read_by_a_thread = data, is_read_by_a_thread
        self.generators: list[Any] = []  # PyTorch's generators of random numbers, which can be saved.
        self.left_over: collections.deque[Any] = collections.deque()  # Batches that Keras hands to the next epoch.

    def fingerprint(self, is_end_known: bool) -> object | None:
        """A value that changes if reading a batch affects later epochs, or `None` if there is no telling.

        `is_end_known` says whether the global generators will be set before the data ends its epoch.
        """
        return 0

    def obstacles(self, has_drawn_from_numpy: bool) -> Iterator[str]:
        """Why a second start of the script would not get the same batches, each with its cure."""
        return iter(())

    def shield_workers(self, scope: contextlib.ExitStack) -> None:
        """Keeps a `SIGTERM` to the whole job from the processes that load batches, since the run still needs them."""


class _PythonSource(DataSource):
    """Data that Python code produces, such as Grain's."""

    def _code(self) -> Any:
        return self.data

    def fingerprint(self, is_end_known: bool) -> object | None:
        return holdings.fingerprint(self._code())

    def obstacles(self, has_drawn_from_numpy: bool) -> Iterator[str]:
        if any(map(_is_unseeded, holdings.bit_generators(self._code()))):
            yield "The data has a NumPy generator without a seed. Give it one."


def _is_unseeded(generator: np.random.BitGenerator) -> bool:
    """Whether a generator was given no seed. NumPy then takes 128 bits from the system."""
    entropy = getattr(getattr(generator, "_seed_seq", None), "entropy", None)
    return isinstance(entropy, int) and entropy.bit_length() > 96


class _Generator(_PythonSource):
    def fingerprint(self, is_end_known: bool) -> None:
        return None


class _PyDataset(_PythonSource):
    def __init__(self, data: Any, enqueuer: Any, is_prefetched: bool) -> None:
        super().__init__(data, is_prefetched or enqueuer is not None)
        self._enqueuer = enqueuer
        self.changes_between_epochs = type(data).on_epoch_end is not keras.utils.PyDataset.on_epoch_end
        if self._enqueuer is not None:
            self.left_over = self._enqueuer.ready_queue.queue

    def fingerprint(self, is_end_known: bool) -> object | None:
        if self._enqueuer is not None:  # Processes read copies of the dataset, and threads read in no fixed order.
            return 0
        if is_end_known or not self.changes_between_epochs:
            return super().fingerprint(is_end_known)
        return holdings.fingerprint((self.data, random.getstate(), np.random.get_state()))

    def obstacles(self, has_drawn_from_numpy: bool) -> Iterator[str]:
        yield from super().obstacles(has_drawn_from_numpy)
        if has_drawn_from_numpy and _is_unseeded(holdings.numpys_global_generator()):
            yield f"The data may have been shuffled before `fit`, by `np.random` without a seed. {_SEED_ALL}"
        if self.data.workers > 1 and self._draws_while_reading():
            yield "The `PyDataset`'s `workers` draw random numbers in no fixed order. Seed each batch by its index."

    def _draws_while_reading(self) -> bool:
        generators = [holdings.numpys_global_generator(), *holdings.bit_generators(self.data)]
        before = holdings.fingerprint((generators, random.getstate()))
        self.data[0]
        return holdings.fingerprint((generators, random.getstate())) != before

    def shield_workers(self, scope: contextlib.ExitStack) -> None:
        if self._enqueuer is None or not self.data.use_multiprocessing:
            return
        module = sys.modules[type(self._enqueuer).__module__]
        context = system.shielded(getattr(module, "_get_mp_context", multiprocessing.get_context)())

        def make_pool(datasets: Any) -> Any:
            return context.Pool(self.data.workers, module.init_pool_generator, (datasets,))

        scope.enter_context(overriding(self._enqueuer, executor_fn=make_pool))


class _DataLoader(_PythonSource):
    def __init__(self, data: Any, is_prefetched: bool) -> None:
        super().__init__(data, is_prefetched)
        self._samplers = data.sampler, data.batch_sampler, getattr(data.batch_sampler, "sampler", None)
        given = (getattr(owner, "generator", None) for owner in (data, *self._samplers))
        self.generators = list(dict.fromkeys(generator for generator in given if hasattr(generator, "initial_seed")))

    def _code(self) -> Any:
        return self.data.dataset, self.data.collate_fn, self._own_samplers()

    def _own_samplers(self) -> list[Any]:
        return [s for s in self._samplers if not type(s).__module__.startswith(("torch.", "keras.", "builtins"))]

    def fingerprint(self, is_end_known: bool) -> object | None:
        """Workers that end with the epoch read copies of the dataset. A sampler may change after its last batch."""
        if self.data.persistent_workers or self._own_samplers():
            return None
        return 0 if self.data.num_workers else super().fingerprint(is_end_known)

    def shield_workers(self, scope: contextlib.ExitStack) -> None:
        loader = self.data
        if loader.num_workers:
            scope.callback(setattr, loader, "multiprocessing_context", loader.multiprocessing_context)
            loader.multiprocessing_context = system.shielded(loader.multiprocessing_context or multiprocessing)


class _TfDataset(DataSource):
    end_leaves_a_trace = True  # At its end, a `repeat` starts its input once more, which uses up a shuffle's seed.

    def fingerprint(self, is_end_known: bool) -> object | None:
        return 0 if tf_graphs.reading_leaves_no_trace(self.data) else None

    def obstacles(self, has_drawn_from_numpy: bool) -> Iterator[str]:
        if tf_graphs.draws_without_a_seed(self.data):
            yield f"The `tf.data.Dataset` is shuffled or draws random numbers without a seed. {_SEED_ALL}"
        if tf_graphs.depends_on_timing(self.data):
            yield (
                "The `tf.data.Dataset` depends on the timing of its threads. Where it has `num_parallel_calls`, use "
                "stateless random operations, and leave `deterministic` on."
            )


def source_of(adapter: Any, is_prefetched: bool) -> DataSource:
    """`is_prefetched` says whether Keras passes Python's data through `tf.data`, whose thread reads ahead."""
    match type(adapter).__name__:
        case "ArrayDataAdapter":
            return DataSource(None, is_read_by_a_thread=False)
        case "GeneratorDataAdapter":
            return _Generator(inspect.getclosurevars(adapter.generator).nonlocals.get("generator"), is_prefetched)
        case "PyDatasetAdapter":
            return _PyDataset(adapter.py_dataset, adapter.enqueuer, is_prefetched)
        case "TorchDataLoaderAdapter":
            return _DataLoader(adapter._dataloader, is_prefetched)
        case "TFDatasetAdapter":
            return _TfDataset(adapter._dataset, is_read_by_a_thread=True)
        case _:
            return _PythonSource(getattr(adapter, "_dataset", adapter), is_read_by_a_thread=True)
