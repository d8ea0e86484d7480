"""The private parts of the frameworks that we lean on. A release that drops one fails the test that is named for it."""

import functools
import operator
import pkgutil

import keras
import numpy as np
import pytest
from helpers import (
    BACKEND,
    KERAS_VERSION,
    LOWERINGS,
    assert_close,
    fit,
    needs_processes,
    small_model,
    snapshot,
    variable,
)

import keras_optx as ox
from keras_optx.interface import keras_internals
from keras_optx.interface.private import PrivateParts


@functools.cache
def _trained():
    model = small_model()
    model.compile(keras.optimizers.Nadam(), "mse", run_eagerly=BACKEND != "jax")
    fit(model)
    return model


ON_A_MODEL = [
    "_compile_config.config",
    "_initial_epoch",
    "_trainable_variables",
    "_non_trainable_variables",
    *(
        f"optimizer.{name}"
        for name in ("_iterations", "_learning_rate", "_trainable_variables", "_u_product", "_var_key")
    ),
    "optimizer._iterations._initializer",
    "optimizer._iterations._value",
    "optimizer._variables",
    *{"jax": ["_jax_state", "_jax_state_synced"], "tensorflow": ["_distribute_strategy"], "torch": []}[BACKEND],
]


def test_a_symbolic_tensor_knows_its_maker():
    model = small_model()
    assert keras_internals.maker_of(*keras_internals.symbolic_outputs(model)) == (
        model.layers[2],
        [model.layers[1].output],
    )


@pytest.mark.parametrize("name", ON_A_MODEL)
def test_keras_has(name):
    operator.attrgetter(name)(_trained())


def test_fit_starts_at_the_initial_epoch_that_we_set():
    model = _trained()
    keras_internals.resume_at(model, 1)
    epochs = fit(model, 2).epoch
    keras_internals.resume_at(model, None)
    assert epochs == [1]


@pytest.mark.once
def test_keras_keeps_exclusions_from_decay_where_we_read_them():
    w, stock = variable([1]), keras.optimizers.AdamW()
    stock.exclude_from_weight_decay([w], ["bias"])
    assert keras_internals.stock_exclusions(stock) == ({keras_internals.stock_key(stock, w)}, ["bias"])


@pytest.mark.skipif(BACKEND == "tensorflow" or KERAS_VERSION < (3, 16), reason="Its variables have no layout.")
def test_a_variable_has_a_layout():
    assert variable([1])._layout is None


@pytest.mark.only("jax", "torch")
def test_keras_takes_rows_through_the_function_that_we_wrap():
    from keras.src import backend

    assert getattr(backend, "ops", backend).numpy.take.func is ox.engine.lookups.take


_HOMES = {"jax": ["internals"], "tensorflow": ["internals"], "torch": ["lookups", "memory"]}[BACKEND]
GROUPS = {
    f"{module.__name__.rpartition('.')[2]}.{name}": group
    for module in (keras_internals, *(pkgutil.resolve_name(f"keras_optx.frameworks.{BACKEND}.{h}") for h in _HOMES))
    for name, group in vars(module).items()
    if isinstance(group, PrivateParts)
}
NEEDED = ("FOR_STEPS", "FOR_FILES", "FOR_CHECKPOINTS", "FOR_STRATEGIES", "FOR_RESUMING")


@pytest.mark.parametrize("path", sorted({path for group in GROUPS.values() for path in group.paths.values()}))
def test_the_framework_has(path):
    pkgutil.resolve_name(path)


def _take_away(group, monkeypatch):
    gone = PrivateParts(group.purpose, f"{BACKEND}:gone", **dict.fromkeys(group.paths, f"{BACKEND}:gone"))
    monkeypatch.setattr(group, "__dict__", vars(gone))


def _with_a_table(optimizer, **arguments):
    keras.utils.set_random_seed(0)
    model = keras.Sequential([keras.Input((), dtype="int32"), keras.layers.Embedding(9, 2), keras.layers.Dense(1)])
    model.compile(optimizer, "mse", **arguments)
    model.fit(np.arange(4), np.ones(4), batch_size=2, shuffle=False, verbose=0)
    return model


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize("name", [name for name in GROUPS if not name.endswith(NEEDED)])
def test_training_does_without(name, monkeypatch):
    _take_away(GROUPS[name], monkeypatch)
    eagerly = name.endswith("EAGER_SPEED")
    if eagerly:
        monkeypatch.setattr(ox.lowering, "_chosen_mode", "portable")
    arguments = {"jit_compile": name.endswith("CUSTOM_CALLS") or BACKEND == "jax", "run_eagerly": eagerly}
    ours, stock = (_with_a_table(library.Adam(0.1), **arguments) for library in (ox, keras.optimizers))
    assert_close(ours.weights, snapshot(stock.weights))
    if name.endswith(("NATIVE", "CUSTOM_CALLS")):
        assert ours.optimizer.lowering == LOWERINGS["portable"]


def _restore_a_checkpoint(model, folder):
    checkpoint = pkgutil.resolve_name("tensorflow:train.Checkpoint")(model.optimizer)
    checkpoint.read(checkpoint.write(str(folder / "run")))


USES = {
    "FOR_FILES": lambda model, folder: model.save_weights(folder / "run.weights.h5"),
    "FOR_RESUMING": lambda model, folder: fit(model, callbacks=[ox.callbacks.Checkpoint(folder)]),
    "FOR_CHECKPOINTS": _restore_a_checkpoint,
}


@pytest.mark.parametrize("name", [name for name in GROUPS if name.endswith(tuple(USES))])
def test_what_cannot_do_without_names_the_version(name, monkeypatch, tmp_path):
    model = small_model()
    model.compile(ox.Adam(), "mse")
    _take_away(GROUPS[name], monkeypatch)
    with pytest.raises(NotImplementedError, match=rf"{BACKEND} \d+\.\d+\S* has no `{BACKEND}.gone`"):
        USES[name.rpartition(".")[2]](model, tmp_path)


@pytest.mark.once
def test_resuming_without_an_initial_epoch_names_the_version():
    model = small_model()
    del model._initial_epoch
    with pytest.raises(NotImplementedError, match=f"keras {keras.__version__} has no `Sequential._initial_epoch`"):
        keras_internals.resume_at(model, 1)


@pytest.mark.only("jax")
def test_fit_on_jax_without_its_state_names_the_version():
    model = small_model()
    model.compile(ox.Adam(), "mse")
    del model._jax_state_synced
    with pytest.raises(NotImplementedError, match=f"keras {keras.__version__} has no `Sequential._jax_state_synced`"):
        fit(model)


@pytest.mark.only("torch")
@needs_processes
def test_distributed_data_parallel_has_what_renews_its_reducer(tmp_path, monkeypatch):
    import torch

    from keras_optx.frameworks.torch import ddp

    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    torch.distributed.init_process_group("gloo", f"file://{tmp_path}/meeting", world_size=1, rank=0)
    try:
        parallel = torch.nn.parallel.DistributedDataParallel(torch.nn.Linear(1, 1))
        assert [name for name in ddp.PRIVATE_PARTS if not hasattr(parallel, name)] == []
    finally:
        torch.distributed.destroy_process_group()
