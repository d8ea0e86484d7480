"""The check that the kernels go through on a system that they have not been tested on."""

import sys
import uuid

import pytest
from forks import TRAIN, on_two_processes, run_python
from helpers import ON_CUDA, apply, fit, needs_processes, no_warning, recorded_jobs, small_model, variable

import keras_optx as ox
from keras_optx import lowering
from keras_optx.commands import check
from keras_optx.interface import system
from keras_optx.ir.codes import CODES
from keras_optx.ir.program import HALF_DTYPES
from keras_optx.lowering import Visit
from keras_optx.native import host_library, kernels, verdict

pytestmark = pytest.mark.skipif(ON_CUDA, reason="test_cuda.py has a GPU's.")


@pytest.fixture
def untried(monkeypatch):
    monkeypatch.setattr(system, "is_tried", lambda: False)
    monkeypatch.setattr(lowering, "_failed_devices", set())
    monkeypatch.setattr(sys.modules["torch"], "__version__", str(uuid.uuid4()))  # So that no verdict is at hand.


@pytest.mark.once
def test_it_takes_in_every_kind_of_kernel():
    with recorded_jobs() as jobs:
        assert check.in_this_process("cpu:0", "native-cpu") is None
    for is_dense in (True, False):
        written = {
            job.program.storage[column]
            for job in jobs
            for column in job.program.written_columns
            if (job.visit is Visit.DENSE) == is_dense
        }
        assert written >= {"float32", "float64", *CODES} and written & set(HALF_DTYPES)
    assert {job.visit for job in jobs} >= {Visit.DENSE, Visit.LISTED, Visit.PADDED}
    assert {dtype for job in jobs for dtype in job.program.storage} >= set(HALF_DTYPES)


@pytest.mark.once
def test_it_sees_a_fault_in_one_kind_alone(monkeypatch):
    source = kernels.kernel_source

    def faulty(program, target):
        is_coded = set(program.storage) & set(CODES)
        return source(program, target).replace("op::subtract", "op::add" if is_coded else "op::subtract")

    monkeypatch.setattr(kernels, "kernel_source", faulty)
    monkeypatch.setattr(kernels, "kernel_address", kernels.kernel_address.__wrapped__)
    assert "8bit" in check.in_this_process("cpu:0", "native-cpu")


@pytest.mark.once
def test_after_a_crash_training_goes_on_and_loads_no_native_code(untried, monkeypatch):
    crash = f"import os; print({verdict.STARTED!r}, flush=True); os._exit(139)"
    monkeypatch.setattr(verdict, "COMMAND", [sys.executable, "-c", crash])
    monkeypatch.setattr(host_library, "load", None)
    for expectation in (pytest.warns(UserWarning, match="ended with status 139"), no_warning("portable")):
        w, optimizer = variable([0]), ox.SGD(1)
        with expectation:
            apply(optimizer, [[1]], [w])
        assert (optimizer.lowering, w.numpy()) == ("plain", -1)


@pytest.mark.slow
@pytest.mark.exhaustive
def test_once_it_has_passed_in_a_real_child_the_step_is_native_and_silent():
    code = """
    import sys, keras, keras_optx.interface.system
    keras_optx.interface.system.is_tried = lambda: False
    sys.modules[keras.config.backend()].__version__ += sys.argv[1]
    sys.stderr = sys.stdout
    """
    build = f".post{uuid.uuid4().int}"
    first, second = (run_python(code + TRAIN, build) for _ in range(2))
    assert first.count("checking the native kernels") == 1
    assert first.endswith(second) and second == "native-cpu\n"


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_it_passes_in_the_users_process_within_a_trace_under_a_strategy(strategy, monkeypatch):
    monkeypatch.setattr(system, "is_tried", lambda: False)
    monkeypatch.setattr(lowering, "_failed_devices", set())
    monkeypatch.setattr(sys.modules["tensorflow"], "__version__", f"2.99.{uuid.uuid4().int}")
    monkeypatch.setattr(verdict, "COMMAND", [sys.executable, "-c", "raise SystemExit('The device is busy.')"])
    cases = check._cases
    monkeypatch.setattr(check, "_cases", lambda: cases()[:1])
    with strategy.scope():
        model = small_model()
        model.compile(ox.SGD(), "mse")
    with no_warning("portable"):
        fit(model)
    assert model.optimizer.lowering == "native-cpu"


@pytest.mark.once
@pytest.mark.slow
@needs_processes
def test_one_process_of_a_group_checks_without_the_others(tmp_path):
    code = """
    from keras_optx.commands import check
    print(rank or check.in_this_process("cpu:0", "native-cpu"))
    """
    assert on_two_processes(code, tmp_path) == ["None\n", "1\n"]
