"""A machine whose one compiler is the extra `compiler`. `./dev extras` runs it."""

import pytest
from forks import run_python
from helpers import BACKEND

CHECK = "import runpy; runpy.run_module('keras_optx', run_name='__main__')"


@pytest.fixture(autouse=True)
def empty_path(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.delenv("CXX", raising=False)


def test_the_native_step_agrees_with_keras():
    output = run_python(CHECK, "check")
    native = [row for row in output.splitlines() if "| native-cpu" in row]
    assert "clang version" in output
    assert len(native) == (10 if BACKEND == "tensorflow" else 5)
    assert all(row.endswith("| ok |") for row in native)


@pytest.mark.only("tensorflow")
def test_without_the_op_library_matrices_and_eager_steps_are_native_and_replicas_portable():
    code = """
        import tensorflow as tf
        (cpu,) = tf.config.list_physical_devices("CPU")
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
        import helpers, keras_optx as ox

        def trained(mode, make, **how):
            ox.set_lowering(mode)
            model = helpers.small_model()
            model.compile(make(), "mse", **how)
            helpers.fit(model)
            return model

        for make, how in [(lambda: ox.Muon(0.01), {}), (lambda: ox.Lamb(0.01), {"run_eagerly": True})]:
            ours, portable = trained("auto", make, **how), trained("portable", make, **how)
            helpers.assert_close(ours.weights, helpers.snapshot(portable.weights))
            print(ours.optimizer.lowering)
        with tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"]).scope():
            print(trained("auto", ox.Adam).optimizer.lowering)
    """
    assert run_python(code).split() == ["native-cpu", "native-cpu", "xla"]
