"""The project as a user meets it: installed, and from the command line."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import table
from forks import Process, run_python
from helpers import ROOT

from keras_optx.native import kernels, toolchain
from keras_optx.native.source import kernel_source

on_tensorflow = pytest.mark.only("tensorflow")
WARNINGS_AS_ERRORS = ["-std=c++17", "-fsyntax-only", "-Wall", "-Wextra", "-Werror", f"-I{toolchain.SOURCES}"]


def _run(*arguments, cwd=ROOT, **environment):
    command = [sys.executable, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, env=os.environ | environment, capture_output=True, text=True, timeout=400)
    assert done.returncode == 0, done.stderr
    return done.stdout


def _command(*arguments, **environment):
    return run_python("import runpy; runpy.run_module('keras_optx', run_name='__main__')", *arguments, **environment)


@on_tensorflow
@pytest.mark.parametrize(
    "name",
    ["tensorflow/ops", "host", "xla_adapter", pytest.param("tensorflow/decompositions", marks=pytest.mark.exhaustive)],
)
def test_the_hosts_compile_without_warnings(name):
    import tensorflow as tf

    flags = [flag.replace("-I", "-isystem", 1) for flag in tf.sysconfig.get_compile_flags()]
    assert toolchain.find_compiler().run([f"{toolchain.SOURCES}/hosts/{name}.cc", *WARNINGS_AS_ERRORS, *flags]) == ""


@on_tensorflow
def test_generated_kernels_compile_without_warnings(native, monkeypatch, tmp_path):
    programs, address = set(), kernels.kernel_address
    monkeypatch.setattr(kernels, "kernel_address", lambda program: programs.add(program) or address(program))
    weights, gradients = table.stream(sparse=table.SPARSE, steps=2)
    for case in (table.OURS[7], table.OURS[27], table.GUARDED[3], table.GUARDED[18]):
        table.train(case, weights, gradients, ["float32", "float64"] * 3)
    table.train(table.Case("Yogi", {"slot_dtype": "bfloat16"}), weights, gradients, ["float16", "bfloat16"] * 3)
    table.train(table.Case("LazyAdam", {"slot_dtype": "8bit"}), weights, gradients, ["float32"] * 5)
    assert len(programs) > 10
    compiler = toolchain.find_compiler()
    for program in programs:
        (tmp_path / "kernel.cc").write_text(kernel_source(program, "cpu"))
        for cpu in ([], compiler.flags_for_this_cpu):
            compiler.run([str(tmp_path / "kernel.cc"), *WARNINGS_AS_ERRORS, *cpu])


@on_tensorflow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_outside_the_checkout_it_runs_natively(source, tmp_path):
    copy, site = tmp_path / "copy", tmp_path / "site"
    for name in ("keras_optx", "tf_ops"):
        shutil.copytree(ROOT / name, copy / name, ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md"):
        shutil.copy(ROOT / name, copy)
    if source == "wheel":
        _run("-m", "build", "--no-isolation", cwd=copy)  # By way of the source distribution.
        (requirement,) = copy.glob("dist/*-py3-none-any.whl")
    else:
        for command in (["init"], ["add", "."], ["-c", "user.name=test", "-c", "user.email=", "commit", "-m", "Copy"]):
            subprocess.run(["git", *command], cwd=copy, check=True, capture_output=True)
        requirement = f"git+{copy.as_uri()}"
    _run("-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--target", site, requirement)
    shutil.rmtree(copy)
    code = """import sys; sys.path.insert(0, sys.argv[1])
import keras, keras_optx as ox
from keras_optx.native.toolchain import SOURCES
w, optimizer = keras.Variable([1.0]), ox.SGD(0.5)
optimizer.apply([keras.ops.ones(1)], [w])
print(SOURCES, optimizer.lowering, w.numpy())"""
    assert run_python(code, site) == f"{site}/keras_optx/tf_ops native-cpu [0.5]\n"


@on_tensorflow
def test_info_says_why_and_builds_nothing(tmp_path):
    assert re.search(r"lowering: +native-cpu", _command("info", KERAS_OPTX_CACHE=str(tmp_path)))
    assert not list(tmp_path.iterdir())
    assert re.search(r"lowering: +xla.*`false` failed", _command("info", CXX="false"))


@pytest.mark.once
@pytest.mark.slow
def test_check_passes_right_steps_and_fails_on_a_wrong_or_a_broken_one():
    code = """
        import runpy, keras_optx as ox
        from keras_optx.commands import check
        check._ROWS_TO_TIME = 40
        ox.Adagrad, ox.AdamW = (lambda *_, **__: ox.Adadelta()), None
        runpy.run_module("keras_optx", run_name="__main__")
    """
    process = Process(code, "check")
    rows = [row.split(" | ") for row in process.communicate()[0].splitlines() if row.startswith("| Ada")]
    assert [row[1] for row in rows[4:]] == ["native-cpu", "plain"] * 2
    verdicts = [re.search("ok|FAILED|MISMATCH", row[-1])[0] for row in rows]
    assert verdicts == ["MISMATCH"] * 2 + ["FAILED"] * 2 + ["ok"] * 4
    assert process.returncode == 1


@pytest.mark.exhaustive
@pytest.mark.only("jax", "torch")
@pytest.mark.slow
def test_tensorflow_need_not_be_installed():
    code = """
        import sys
        sys.modules["tensorflow"] = None
        import helpers, keras_optx as ox
        model = helpers.small_model()
        model.compile(ox.AdamW(0.05), "mse")
        losses = helpers.fit(model, 5).history["loss"]
        print(losses[-1] < losses[0], model.optimizer.lowering)
    """
    assert run_python(code, cold=True) == "True native-cpu\n"


@pytest.mark.once
def test_no_two_classes_have_one_name():
    sources = (path.read_text() for path in (ROOT / "keras_optx").rglob("*.py"))
    names = [name for source in sources for name in re.findall(r"^class _?(\w+)", source, re.MULTILINE)]
    assert len(names) > 100 and {name for name in names if names.count(name) > 1} == set()
