"""How a run with `Checkpoint` stops: for good, for now, on a signal, and when it cannot save."""

import errno
import os
import signal
import stat
import sys
import time
from pathlib import Path

import keras
import numpy as np
import pytest
import runs
from forks import Process
from helpers import ON_WINDOWS, TESTS, assert_same_bits, needs_processes
from runs import files, plain

from keras_optx.callbacks import Checkpoint
from keras_optx.interface import system


def _steps(model):
    return int(model.optimizer.iterations.numpy())


def _at(hook, action):
    return keras.callbacks.LambdaCallback(**{hook: lambda *_, **__: action()})


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize(("hook", "steps"), [("on_epoch_end", 4), ("on_train_batch_end", 1)])
def test_a_callback_that_stops_training_ends_the_run(hook, steps, tmp_path):
    def train(seed):
        model = plain(seed)
        history = runs.train(model, [Checkpoint(tmp_path), _at(hook, lambda: setattr(model, "stop_training", True))], 9)
        assert (_steps(model), history.epoch) == (steps, [0])
        return runs.bits(model)

    expected = train(0)
    for seed in (1, 2):
        with pytest.warns(UserWarning, match="had ended"):
            assert_same_bits(train(seed), expected)


@pytest.mark.once
def test_early_stopping_ends_the_run_until_it_is_given_more_patience(tmp_path):
    def epochs(patience):
        stopper = keras.callbacks.EarlyStopping(patience=patience, min_delta=9)
        return runs.train(plain(0), [Checkpoint(tmp_path), stopper], 9).epoch

    assert epochs(1) == [0, 1]
    with pytest.warns(UserWarning, match="had ended"):
        assert epochs(1) == [0, 1]
    assert epochs(2) == [0, 1, 2]


@pytest.mark.exhaustive("jax", "tensorflow")
def test_a_run_that_is_paused_goes_on(tmp_path):
    expected = runs.train(straight := plain(0), []).history
    for hook, steps in (("on_train_batch_end", 1), ("on_epoch_end", 4), ("on_epoch_begin", 5)):
        checkpoint = Checkpoint(tmp_path)
        runs.train(model := plain(0), [checkpoint, _at(hook, checkpoint.pause)])
        assert _steps(model) == steps
    resumed = plain(1)
    assert runs.train(resumed, [Checkpoint(tmp_path)]).history == expected
    assert_same_bits(runs.bits(resumed), runs.bits(straight))


@pytest.mark.once
@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGINT, *([signal.SIGBREAK] if ON_WINDOWS else [])])
def test_a_handler_of_ones_own_gets_the_signal_after_the_save_and_may_pause_the_run(number, tmp_path):
    runs.train(straight := plain(0), [])
    stopped, earlier = plain(0), signal.getsignal(number)

    def handle(*_):
        stopped.stop_training = bool(files(tmp_path))

    install = _at("on_train_begin", lambda: signal.signal(number, handle))
    try:
        runs.train(
            stopped, [Checkpoint(tmp_path), install, _at("on_train_batch_end", lambda: signal.raise_signal(number))]
        )
    finally:
        assert signal.signal(number, earlier) is handle
    assert _steps(stopped) == 1
    runs.train(resumed := plain(1), [Checkpoint(tmp_path)])
    assert_same_bits(runs.bits(resumed), runs.bits(straight))


_WITH_WORKERS = f"""
    import multiprocessing, pathlib, sys, time
    sys.path.insert(0, {str(TESTS / "callbacks")!r})
    import keras, runs, keras_optx as ox
    folder, kind, method = pathlib.Path(sys.argv[1]), *sys.argv[2:]
    multiprocessing.current_process().daemon = False
    multiprocessing.set_start_method(method, force=True)
    if kind == "DataLoader":
        import torch
        data = torch.utils.data.DataLoader(runs.Slow(), None, num_workers=2)
    else:
        data = runs.Slow(workers=2, use_multiprocessing=True)
    def step(batch, logs):
        (folder / "started").touch()
        time.sleep(0.5)
    callbacks = [ox.callbacks.Checkpoint(folder), keras.callbacks.LambdaCallback(on_train_batch_begin=step)]
    runs.train(runs.plain(0), callbacks, x=data)
"""


def _is_group_alive(group):
    states = (path.read_text().rpartition(")")[2].split() for path in Path("/proc").glob("[0-9]*/stat"))
    try:
        return any(state[0] != "Z" and int(state[2]) == group for state in states)
    except OSError:  # A process has ended meanwhile.
        return True


@pytest.mark.slow
@pytest.mark.exhaustive("jax", "tensorflow")
@needs_processes
@pytest.mark.parametrize(
    ("kind", "method"),
    [
        ("PyDataset", "fork"),
        pytest.param("DataLoader", "fork", marks=pytest.mark.only("torch")),
        pytest.param("PyDataset", "spawn", marks=[pytest.mark.only("torch"), pytest.mark.exhaustive]),
        pytest.param("DataLoader", "spawn", marks=[pytest.mark.only("torch"), pytest.mark.exhaustive]),
    ],
)
def test_a_signal_to_the_whole_process_group_leaves_a_checkpoint_and_no_process(kind, method, tmp_path):
    process, deadline = Process(_WITH_WORKERS, tmp_path, kind, method), time.monotonic() + 200
    while not (tmp_path / "started").exists() and time.monotonic() < deadline:
        time.sleep(0.01)
    os.killpg(process.pid, signal.SIGTERM)
    errors = process.communicate(timeout=100)[1]
    assert process.returncode == -signal.SIGTERM, errors
    assert files(tmp_path) == ["checkpoint-000001.zip"]
    while _is_group_alive(process.pid):
        assert time.monotonic() < deadline
        time.sleep(0.05)


@pytest.mark.once
def test_two_checkpoints_in_one_fit_are_refused(tmp_path):
    with pytest.raises(ValueError, match="`callbacks` can hold only one `Checkpoint`"):
        runs.train(plain(0), [Checkpoint(tmp_path / "often", 3), Checkpoint(tmp_path / "by epoch")])
    assert not list(tmp_path.iterdir())


def _fill_disk(monkeypatch):
    def no_room(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    monkeypatch.setattr(os, "fsync", no_room)


@pytest.mark.once
def test_a_folder_that_takes_no_checkpoint_is_an_error_after_the_first_batch(tmp_path, monkeypatch):
    runs.train(plain(0), [Checkpoint(tmp_path, keep=1)], 1)
    _fill_disk(monkeypatch)
    with pytest.raises(RuntimeError, match="no checkpoint can be written in the `folder`.*No space left"):
        runs.train(model := plain(1), [Checkpoint(tmp_path, keep=1)])
    assert _steps(model) == 5
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-000001.zip"]


@pytest.mark.once
@pytest.mark.parametrize("cause", ["No space left", "low/kernel' is not finite"])
def test_three_failures_in_a_row_are_an_error_and_leave_the_earlier_files(cause, tmp_path, monkeypatch):
    model = plain(0)

    def spoil(epoch, logs):
        if epoch == 1 and "space" in cause:
            _fill_disk(monkeypatch)
        elif epoch == 1:
            model.weights[0].assign(np.full((4, 4), np.nan))

    callbacks = [Checkpoint(tmp_path, keep=1), keras.callbacks.LambdaCallback(on_epoch_begin=spoil)]
    with (
        pytest.warns(UserWarning, match=f"not saved.*{cause}"),
        pytest.raises(RuntimeError, match=f"in a row.*{cause}"),
    ):
        runs.train(model, callbacks, 9)
    assert _steps(model) == 16
    assert [path.name for path in tmp_path.glob("checkpoint-*")] == ["checkpoint-000001.zip"]


@pytest.mark.once
@pytest.mark.skipif(ON_WINDOWS, reason="Windows cannot sync a folder.")
def test_a_file_and_its_name_are_on_the_disk_before_the_older_one_is_removed(tmp_path, monkeypatch):
    events = []

    def note(descriptor):
        events.append(("folder" if stat.S_ISDIR(os.fstat(descriptor).st_mode) else "file", files(tmp_path)))

    monkeypatch.setattr(os, "fsync", note)
    runs.train(plain(0), [Checkpoint(tmp_path, keep=1)], 2)
    older, newer = "checkpoint-000001.zip", "checkpoint-000002.zip"
    assert events[-2:] == [("file", [older]), ("folder", [older, newer])]


@pytest.mark.once
@pytest.mark.skipif(ON_WINDOWS, reason="Windows has no `fcntl`.")
def test_macos_is_asked_to_flush_the_drives_own_cache(tmp_path, monkeypatch):
    import fcntl

    commands = []
    (tmp_path / "written").touch()
    with monkeypatch.context() as patch:
        patch.setattr(sys, "platform", "darwin")
        patch.setattr(fcntl, "F_FULLFSYNC", 51, raising=False)
        patch.setattr(fcntl, "fcntl", lambda descriptor, command: commands.append(command))
        system.replace_durably(tmp_path / "written", tmp_path / "whole")
    assert commands == [51, 51]
