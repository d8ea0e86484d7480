"""A run that is stopped and resumed, against one that never was."""

import os
import shutil
import signal
import time
import tracemalloc
import zipfile

import keras
import numpy as np
import pytest
import runs
from forks import Process, on_two_processes
from helpers import (
    BACKEND,
    KERAS_VERSION,
    ON_WINDOWS,
    TESTS,
    assert_close,
    assert_same_bits,
    needs_processes,
    policy,
    small_data,
    small_model,
)
from runs import assert_resumes, files, plain

import keras_optx as ox
from keras_optx.callbacks import Checkpoint


@pytest.mark.exhaustive("jax", "tensorflow")
def test_within_an_epoch_with_lora_dropout_and_callbacks_that_have_state(tmp_path):
    def callbacks(model):
        return [
            keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.7 * rate),
            keras.callbacks.ReduceLROnPlateau(patience=1, min_delta=9),
            keras.callbacks.EarlyStopping(patience=9, restore_best_weights=True),
            ox.callbacks.UseAverage(),
            ox.callbacks.LogStats(by="group"),
        ]

    model = assert_resumes(tmp_path, lambda seed: runs.dropping(seed=seed), [6], callbacks)
    assert len(files(tmp_path)) == 2
    with pytest.warns(UserWarning, match="had ended"):
        again = runs.dropping(seed=5)
        runs.train(again, [Checkpoint(tmp_path), *callbacks(again), runs.crash_after(0)])
    assert_same_bits(runs.bits(again), runs.bits(model))


def _scaled(seed):
    with policy("mixed_float16"):
        return runs.dropping(ox.Adam(0.05, gradient_accumulation_steps=3), seed)


def _unbuilt(seed):
    model = keras.Sequential([keras.layers.Dense(3), keras.layers.GaussianNoise(0.1), keras.layers.Dense(1)])
    model.compile(keras.optimizers.Nadam(0.05), "mse", metrics=["mae"])
    return model


def _frozen(seed):
    model = small_model(seed)
    model.layers[0].trainable = False
    model.compile(ox.Adam(0.05), "mse")
    return model


def _by_layer(seed):
    model = small_model(seed)
    by_path = keras.optimizers.OptimizerMap(ox.Adam(0.05), {".*head/.*": keras.optimizers.SGD(0.1, 0.9)})
    model.compile(keras.optimizers.MultiOptimizer(by_path), "mse")
    return model


CASES = {
    "shuffled data": {"make": plain, "data": lambda: {"x": runs.shuffled_source()}, "crashes": [6, 3]},
    "an endless stream": {"make": plain, "data": lambda: {"x": runs.endless_source(), "steps_per_epoch": 4}},
    "data that draws from NumPy": {"make": plain, "data": lambda: {"x": runs.noisy_source(), "steps_per_epoch": 4}},
    "a pass over several epochs": {
        "make": plain,
        "data": lambda: {**runs.source_of_global_order(), "steps_per_epoch": 2, "epochs": 5},
    },
    "each epoch": {"make": plain, "every": None},
    "loss scaling and accumulation": {"make": _scaled, "every": 5},
    "a stock optimizer on an unbuilt model": {"make": _unbuilt},
    "unfreezing": {"make": _frozen, "callbacks": lambda model: [ox.callbacks.Unfreeze(model.layers[0], 1, l2=0.1)]},
}
if BACKEND != "torch" or KERAS_VERSION >= (3, 16):
    CASES["several steps a call"] = {"make": lambda seed: plain(seed, steps_per_execution=2), "crashes": [3]}
if KERAS_VERSION >= (3, 15):
    CASES["a MultiOptimizer"] = {"make": _by_layer}


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.parametrize("case", CASES.values(), ids=CASES)
@pytest.mark.sampled(3)
def test_it_resumes_bit_for_bit(case, tmp_path):
    assert_resumes(tmp_path, **{"crashes": [7]} | case)


@pytest.mark.only("torch")
@pytest.mark.parametrize("kind", ["own generator", pytest.param("workers", marks=needs_processes)])
@pytest.mark.parametrize("steps_per_epoch", [None, 2])
def test_a_data_loader_resumes_its_order(kind, steps_per_epoch, tmp_path):
    import torch

    def data():
        how = {"num_workers": 1} if kind == "workers" else {"generator": torch.Generator().manual_seed(0)}
        loader = torch.utils.data.DataLoader(list(zip(*small_data(), strict=True)), 7, shuffle=True, **how)
        return {"x": loader, "steps_per_epoch": steps_per_epoch, "epochs": 5, "validation_data": small_data(6)}

    assert_resumes(tmp_path, plain, [4, 3], data=data)  # At the end of a pass, and within one.


@pytest.mark.once
def test_a_dataset_that_shuffles_its_last_order_with_numpys_global_generator(tmp_path):
    def data():
        np.random.seed(0)
        return {"x": runs.Shuffling(np.random), "steps_per_epoch": 2, "epochs": 6}

    assert_resumes(tmp_path, plain, [9], data=data)


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_a_script_without_a_seed_resumes_the_order_of_its_arrays(tmp_path):
    import tensorflow as tf

    def unseeded(seed):
        model = plain(seed)
        tf.random.set_seed(None)
        return model

    runs.train(straight := unseeded(0), [Checkpoint(tmp_path, 6, keep=2)])
    (tmp_path / files(tmp_path)[-1]).unlink()
    runs.train(resumed := unseeded(1), [Checkpoint(tmp_path, 6)])
    assert_same_bits(runs.bits(resumed), runs.bits(straight))


@pytest.mark.only("tensorflow", "torch")
def test_a_model_with_optimizers_of_its_own(tmp_path):
    assert_resumes(
        tmp_path,
        lambda seed: runs.Adversaries(seed, keras.optimizers),
        [6],
        lambda model: [ox.callbacks.UseAverage(optimizer=model.of_maker)],
        lambda: dict(zip("xy", small_data(), strict=True), batch_size=6),
        bits=lambda model: runs.bits(model, model.of_maker, model.of_judge),
    )


@pytest.mark.once
def test_damage_to_the_newest_file_anywhere_falls_back_on_the_one_before(tmp_path):
    runs.train(straight := plain(0), [Checkpoint(tmp_path / "whole")])
    content, random = (tmp_path / "whole/checkpoint-000003.zip").read_bytes(), np.random.default_rng(0)
    for trial in range(12):
        folder = shutil.copytree(tmp_path / "whole", tmp_path / str(trial))
        damaged, start = bytearray(content), random.integers(len(content))
        damaged[start : start + 200] = b"" if trial % 3 == 0 else random.bytes(len(damaged[start : start + 200]))
        (folder / "checkpoint-000003.zip").write_bytes(damaged[: len(damaged) // 2] if trial == 1 else damaged)
        with pytest.warns(UserWarning, match=r"000003.zip' is damaged.*resumes from.*000002.zip"):
            runs.train(model := plain(1), [Checkpoint(folder)])
        assert_same_bits(runs.bits(model), runs.bits(straight))
    for path in folder.glob("*.zip"):
        path.write_bytes(b"")
    with pytest.raises(ValueError, match="No checkpoint in .* is whole"):
        runs.train(plain(1), [Checkpoint(folder)])


@pytest.mark.once
def test_a_file_that_another_program_has_open_does_not_stop_the_run(tmp_path):
    runs.train(plain(0), [Checkpoint(tmp_path, keep=1)], 1)
    with (tmp_path / "checkpoint-000001.zip").open("rb"):  # Windows cannot delete it meanwhile.
        runs.train(plain(1), [Checkpoint(tmp_path, keep=1)], 2)
    runs.train(plain(2), [Checkpoint(tmp_path, keep=1)], 3)
    assert files(tmp_path) == ["checkpoint-000003.zip"]


@pytest.mark.once
def test_a_file_of_another_run_is_refused_and_nothing_changes(tmp_path):
    runs.train(plain(0), [Checkpoint(tmp_path)], 1)
    before = (tmp_path / "checkpoint-000001.zip").read_bytes()
    others = {"layer": runs.dropping(), "class": small_model(1), "slots": small_model(1)}
    others["class"].compile(ox.Adam(), "mse"), others["slots"].compile(ox.SGD(0.05), "mse")
    differences = (
        r"low/kernel', float32 of shape \(4, 4\).*shape \(4, 6\)",
        "is SGD, and this run's is Adam",
        "momentum",
    )
    for model, difference in zip(others.values(), differences, strict=True):
        weights = model.get_weights()
        with pytest.raises(ValueError, match=f"of another run.*{difference}"):
            runs.train(model, [Checkpoint(tmp_path)])
        assert_same_bits(model.get_weights(), weights)
    assert (tmp_path / "checkpoint-000001.zip").read_bytes() == before
    assert files(tmp_path) == ["checkpoint-000001.zip"]


@pytest.mark.once
def test_bad_arguments_and_a_folder_in_use_are_refused(tmp_path):
    for name, value in {"every": 0, "keep": 0, "folder": "gs://bucket/run", "optimizer": "adam"}.items():
        with pytest.raises((ValueError, TypeError), match=f"`{name}`"):
            Checkpoint(**{"folder": tmp_path, name: value})
    second = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: runs.train(plain(1), [Checkpoint(tmp_path)]))
    with pytest.raises(RuntimeError, match="Another run is using"):
        runs.train(plain(0), [Checkpoint(tmp_path), second])


@pytest.mark.once
def test_large_arrays_are_streamed_and_nothing_is_pickled(tmp_path, monkeypatch):
    monkeypatch.setattr(ox.saving.archive, "_PIECE_BYTES", 1 << 16)

    def make():
        model = keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(n) for n in (*[512] * 8, 1))])
        model.compile(ox.Adam(), "mse")
        return model

    runs.train(straight := make(), [], 1)
    model, size = make(), 4 * straight.count_params()
    tracemalloc.start()
    runs.train(straight, [Checkpoint(tmp_path)], 1)
    with pytest.warns(UserWarning, match="had ended"):
        runs.train(model, [Checkpoint(tmp_path)], 1)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < size * 2 / 3
    assert_same_bits(runs.bits(model), runs.bits(straight))
    assert {name.partition("/")[0] for name in zipfile.ZipFile(tmp_path / files(tmp_path)[0]).namelist()} == {
        "header.json",
        "arrays",
    }


def test_a_saved_file_of_format_1_resumes(tmp_path):
    shutil.copy(TESTS / "saved/format_1_run.zip", tmp_path / "checkpoint-000001.zip")
    model, stock = plain(1), small_model(0)
    stock.compile(keras.optimizers.SGD(0.05, 0.9), "mse")
    data = dict(zip("xy", small_data(), strict=True), batch_size=6, shuffle=False)
    stock.set_weights(list(np.load(TESTS / "saved/format_1_run_start.npz").values()))
    runs.train(stock, [], **data)
    assert runs.train(model, [Checkpoint(tmp_path)], **data).epoch == [0, 1, 2]
    assert_close(model.weights, stock.get_weights())


_TRAINING = f"""
    import sys, pathlib, zlib
    sys.path.insert(0, {str(TESTS / "callbacks")!r})
    import keras, runs, keras_optx as ox
    folder = pathlib.Path(sys.argv[1])
"""


@pytest.mark.slow
@pytest.mark.exhaustive
@pytest.mark.once
def test_kills_at_random_moments_and_a_request_to_end(tmp_path):
    code = f"""{_TRAINING}
    model = runs.dropping()
    started = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: (folder / "started").touch())
    runs.train(model, [ox.callbacks.Checkpoint(folder, int(sys.argv[2])), started], 40)
    print(zlib.crc32(b"".join(x.tobytes() for x in runs.bits(model))))
    """
    straight, folder = Process(code, tmp_path / "straight", 1000), tmp_path / "killed"
    # On Windows, `os.kill` cannot ask, and ends the process at once.
    stops = [(signal.SIGTERM, 1)] * 4 if ON_WINDOWS else [(signal.SIGTERM, 1000), *[(signal.SIGKILL, 1)] * 4]
    for (number, every), delay in zip(stops, np.random.default_rng(0).uniform(0, 0.15, len(stops)), strict=True):
        (folder / "started").unlink(missing_ok=True)
        process, deadline = Process(code, folder, every), time.monotonic() + 200
        while not (folder / "started").exists() and time.monotonic() < deadline:
            time.sleep(0.005)
        time.sleep(delay)
        os.kill(process.pid, number)
        errors = process.communicate()[1]
        assert process.returncode == (number if ON_WINDOWS else -number), errors
        assert files(folder)
    assert Process(code, folder, 1000).finish() == straight.finish()
    assert not list(folder.glob("*.partial"))


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.only("torch")
@needs_processes
def test_two_processes_go_on_from_the_newest_that_both_have(tmp_path):
    code = f"""{_TRAINING}
    import helpers
    def trained(seed, callbacks):
        model = runs.dropping(ox.Adam(0.05, shard_state=True), seed)
        parallel = torch.nn.parallel.DistributedDataParallel(model, find_unused_parameters=True)
        object.__setattr__(model, "ddp_model", parallel)
        torch.manual_seed(seed + rank)
        x, y = (part[rank::2] for part in helpers.small_data(48))
        runs.train(model, callbacks, x=x, y=y, batch_size=6)
        return runs.bits(model)
    straight = trained(0, [])
    with pytest.raises(runs.Crash):
        trained(0, [ox.callbacks.Checkpoint(folder / "run", 1), runs.crash_after(7)])
    if rank:
        (folder / "run/checkpoint-000007-process-1.zip").unlink()
    helpers.assert_same_bits(trained(5, [ox.callbacks.Checkpoint(folder / "run", 1)]), straight)
    """
    on_two_processes(code, tmp_path)
    assert len(files(tmp_path / "run")) == 4


@pytest.mark.only("tensorflow")
@pytest.mark.exhaustive
def test_on_two_replicas_with_all_our_callbacks(strategy, tmp_path):
    def make(seed):
        with strategy.scope():
            stack = [keras.layers.Dense(3), keras.layers.BatchNormalization(), keras.layers.Dense(1)]
            model = keras.Sequential([keras.Input((4,)), *stack])
            model.compile(ox.recommended(model, 12, guards=[ox.guards.SkipNonFinite()]), "mse")
        return model

    def callbacks(model):
        return [ox.callbacks.LogStats(by="group"), ox.callbacks.Rollback()]

    # The validation loss depends on each replica's own moving statistics.
    assert_resumes(tmp_path, make, [6], callbacks)
    alone = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3), keras.layers.BatchNormalization()])
    alone.add(keras.layers.Dense(1))
    alone.compile(ox.recommended(alone, 12, guards=[ox.guards.SkipNonFinite()]), "mse")
    assert len(runs.train(alone, [Checkpoint(tmp_path), *callbacks(alone)], epochs=4).history["loss"]) == 4


@pytest.mark.only("torch")
def test_the_buffers_of_a_wrapped_module(tmp_path):
    import torch

    def make(seed):
        wrapped = keras.layers.TorchModuleWrapper(torch.nn.BatchNorm1d(4), output_shape=(None, 4))
        model = keras.Sequential([keras.Input((4,)), wrapped, small_model(seed)])
        model.compile(ox.SGD(0.05), "mse")
        return model

    assert_resumes(tmp_path, make, [6], bits=lambda model: [x.numpy() for x in model.layers[0].module.buffers()])


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.only("torch")
@needs_processes
def test_three_processes_resume_to_the_same_bits(tmp_path):
    code = f"""{_TRAINING}
    import helpers, pytest, torch
    rank = int(sys.argv[2])
    torch.distributed.init_process_group("gloo", f"file://{{folder}}/meeting", world_size=3, rank=rank)
    def trained(callbacks):
        x, y = (part[rank::3] for part in helpers.small_data(72))
        runs.train(model := runs.plain(0), callbacks, x=x, y=y, batch_size=6)
        return runs.bits(model)
    straight = trained([])
    for every in (1, None):
        with pytest.raises(runs.Crash):
            trained([ox.callbacks.Checkpoint(folder / str(every), every), runs.crash_after(6)])
        helpers.assert_same_bits(trained([ox.callbacks.Checkpoint(folder / str(every), every)]), straight)
    """
    for process in [Process(code, tmp_path, rank, GLOO_SOCKET_IFNAME="lo") for rank in range(3)]:
        process.finish()


@pytest.mark.exhaustive
@pytest.mark.slow
@pytest.mark.only("torch")
@needs_processes
def test_a_process_that_cannot_write_stops_all_that_share_the_optimizers_state(tmp_path):
    code = f"""{_TRAINING}
    import zipfile
    def no_room(*arguments, **keywords):
        raise OSError("No space left on device")
    model = runs.plain(0)
    model.compile(ox.Adam(0.05, shard_state=True), "mse")
    runs.train(model, [], 1)
    if rank:
        zipfile.ZipFile.open = no_room
    with pytest.raises(RuntimeError, match="no checkpoint can be written"):
        runs.train(model, [ox.callbacks.Checkpoint(folder / "run")])
    """
    on_two_processes(code, tmp_path)
    assert not files(tmp_path / "run")
