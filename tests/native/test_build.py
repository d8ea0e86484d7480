"""The build and its cache, when things go wrong."""

import os
import shutil
import signal
import time

import pytest
from forks import TRAIN, Process, run_python

from keras_optx.native import cache, toolchain

pytestmark = pytest.mark.once


@pytest.mark.parametrize("compiler", ["/no/such/compiler", "false"])
def test_without_a_compiler_it_trains_and_warns_once(compiler, tmp_path):
    output = run_python(TRAIN, CXX=compiler, KERAS_OPTX_CACHE=tmp_path, KERAS_OPTX_LOWERING="auto")
    assert output.startswith("plain ")
    assert output.count("portable lowering") == output.count("apt-get install g++") == output.count("[compiler]") == 1


# The rest use a tiny library, since the cache treats all alike.


def _library(number=42):
    source = f'extern "C" __attribute__((visibility("default"))) int answer() {{ return {number}; }}'
    return cache.Library("answer", source, toolchain.find_compiler(), [], [])


def _answer(library):
    import ctypes

    # A copy, because a path is loaded only once.
    path = library.build()
    return ctypes.CDLL(shutil.copy(path, path.with_name(f"copy-{time.monotonic_ns()}"))).answer()


@pytest.fixture
def folder(tmp_path, monkeypatch):
    root = tmp_path / "a cache; with $(odd) 'text'"
    monkeypatch.setenv("KERAS_OPTX_CACHE", str(root))
    return root / "libraries"


def test_a_truncated_or_foreign_library_is_rebuilt(folder):
    library = _library()
    path = library.build()
    assert folder.stat().st_mode & 0o777 == 0o700
    for content in (path.read_bytes()[:5000], b"", _library(7).build().read_bytes()):
        path.write_bytes(content)
        assert library.cached() is None
        assert _answer(library) == 42


def test_a_cache_that_cannot_be_written_or_trusted_is_left_alone(folder):
    folder.parent.write_text("A file in the folder's place stops even root.")
    assert _answer(_library()) == 42
    folder.parent.unlink()
    assert _library().build().parent == folder
    folder.chmod(0o777)
    assert _library().build().parent != folder


@pytest.mark.parametrize("how", [signal.SIGKILL, signal.SIGINT])
def test_an_interrupted_build_leaves_nothing_that_is_loaded(how, folder, tmp_path):
    compiler = tmp_path / "stalling-compiler"
    compiler.write_text(f'#!/bin/sh\necho half > "$3"\ntouch "{tmp_path}/started"\nsleep 60\n')
    compiler.chmod(0o755)
    code = "import signal, test_build; signal.signal(2, signal.default_int_handler); test_build._library().build()"
    process = Process(code, CXX=compiler)
    deadline = time.monotonic() + 120
    while not (tmp_path / "started").exists() and time.monotonic() < deadline:
        time.sleep(0.05)
    os.killpg(process.pid, how)
    errors = process.communicate(timeout=60)[1]
    assert ("KeyboardInterrupt" in errors) == (how == signal.SIGINT)
    assert _library().cached() is None
    assert _answer(_library()) == 42
    assert not list(folder.glob("*.building-*"))


def test_where_there_is_no_native_build_it_falls_back_and_touches_no_cache(tmp_path):
    like_windows = """
    import os, sys, filelock, platformdirs
    sys.platform = "win32"
    del os.geteuid, os.register_at_fork
    """
    output = run_python(like_windows + TRAIN, KERAS_OPTX_CACHE=tmp_path, KERAS_OPTX_LOWERING="auto")
    assert output.startswith("plain ")
    assert output.count("Linux alone, and this is win32") == 1
    assert not list(tmp_path.iterdir())
