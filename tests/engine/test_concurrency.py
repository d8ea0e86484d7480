"""Threads, child processes, long runs and limits."""

import concurrent.futures
import gc
import signal
import weakref

import numpy as np
import pytest
from forks import run_python, run_script
from helpers import BACKEND, apply, assert_same_bits, fit, needs_fork, small_model, snapshot, tensor, variable

import keras_optx as ox
from keras_optx import rules
from keras_optx.engine.roster import MAX_VARIABLES
from keras_optx.engine.stepper import Stepper
from keras_optx.step.phase import Phase

SIZE, STEPS = 100_000, 25  # Large enough for several threads to share a pass.


def _at_once(*functions):
    pool = concurrent.futures.ThreadPoolExecutor(len(functions))
    for future in [pool.submit(lambda f=f: [f() for _ in range(STEPS)]) for f in functions]:
        future.result(timeout=120)
    pool.shutdown()


def test_one_optimizer_from_several_threads_takes_whole_steps(lowering):
    def start():
        variables = [variable(np.ones(SIZE)), variable(np.ones(3))]
        gradients = [tensor(np.full(v.shape, 0.5), v) for v in variables]
        optimizer = ox.Lamb(0.01, global_clipnorm=1.0, gradient_accumulation_steps=3)
        return variables, optimizer, lambda: optimizer.apply(gradients, variables)

    (variables, optimizer, step), (expected, alone, step_alone) = start(), start()
    _at_once(*[step] * 4)
    for _ in range(4 * STEPS):
        step_alone()
    assert_same_bits(snapshot(variables + optimizer.variables), snapshot(expected + alone.variables))


@pytest.mark.parametrize("traced", [False, pytest.param(True, marks=pytest.mark.only("tensorflow"))])
def test_two_optimizers_over_shared_variables_lose_nothing(traced, lowering):
    variables = [variable(np.zeros(SIZE)) for _ in range(3)]
    optimizers, ones = [ox.SGD(1), ox.SGD(2)], [tensor(np.ones(SIZE), variables[0])] * 3
    steps = [lambda: optimizers[0].apply(ones, variables), lambda: optimizers[1].apply(ones, variables[::-1])]
    if traced:
        import tensorflow as tf

        steps = [tf.function(step, autograph=False).get_concrete_function() for step in steps]
    _at_once(*steps * 2)
    assert all((v.numpy() == -2 * STEPS * (1 + 2)).all() for v in variables)
    for optimizer in optimizers:
        state = optimizer.state_dict()
        assert {state["iterations"], *(v["counts"]["updates"] for v in state["variables"])} == {2 * STEPS}


@pytest.mark.exhaustive("tensorflow")
@pytest.mark.only("tensorflow", "torch")
@pytest.mark.slow
@needs_fork
def test_after_a_fork_it_steps_though_the_thread_pool_and_a_lock_holder_are_gone():
    code = """
        import os, signal, threading, keras, numpy as np, keras_optx as ox
        from keras_optx.engine import exclusive

        w, gradient = keras.Variable(np.zeros(300_000, "float32")), keras.ops.ones(300_000)
        optimizer = ox.SGD(1)
        optimizer.apply([gradient], [w])
        holder = threading.Thread(target=exclusive._lock.acquire)
        holder.start(), holder.join()
        if (child := os.fork()) == 0:
            signal.alarm(60)
            optimizer.apply([gradient], [w])
            print(optimizer.lowering, float(w.value[-1]), flush=True)
            os._exit(0)
        print(os.waitpid(child, 0)[1], float(w.value[-1]))
    """
    assert run_python(code, KERAS_OPTX_LOWERING="native") == "native-cpu -2.0\n0 -1.0\n"


@pytest.mark.exhaustive
@pytest.mark.only("torch")
@pytest.mark.slow
def test_a_spawned_process_goes_on_with_a_pickled_optimizer(tmp_path):
    (tmp_path / "spawning.py").write_text("""
import multiprocessing, keras, keras_optx as ox

def step(optimizer):
    w = keras.Variable([0.0])
    optimizer.apply([keras.ops.ones(1)], [w])
    return optimizer.lowering, float(w.numpy()[0])

if __name__ == "__main__":
    optimizer = ox.SGD(1, momentum=0.5)
    step(optimizer)
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        print(pool.apply(step, [optimizer]))
""")
    assert run_script(tmp_path / "spawning.py", cold=True) == "('native-cpu', -1.5)\n"


def test_a_dropped_optimizer_and_its_slots_are_freed(lowering):
    w, optimizer = variable(np.ones(3)), ox.Lookahead(ox.Adam(groups=[ox.Group(".", l2=0.1)]))
    apply(optimizer, [np.ones(3)], [w])
    slot = optimizer.variables[2]
    references = [weakref.ref(optimizer), weakref.ref(slot), *([weakref.ref(slot.value)] if BACKEND != "jax" else [])]
    del optimizer, slot
    gc.collect(), gc.collect()
    assert [reference() for reference in references] == [None] * len(references)


@pytest.mark.only("tensorflow")
def test_new_optimizers_give_tensorflow_no_new_names_to_remember():
    w, first, second = variable(np.ones(3)), ox.Adam(), ox.Adam()
    first.build([w]), second.build([w])
    assert [v.value.name for v in first.variables] == [v.value.name for v in second.variables]
    assert all(v.path.startswith(f"{second.name}/") for v in second.variables)


def _long_rule(length):
    def rule(g, w, state, h):
        for _ in range(length):
            g = g + w
        return g

    return type("Long", (ox.Optimizer,), {"rule": staticmethod(rule)})()


@pytest.mark.once
def test_limits_are_above_real_use_and_refuse_at_once():
    w = variable([1.0])
    _long_rule(4000).build([w])
    with pytest.raises(ValueError, match="more than 4096 operations"):
        apply(_long_rule(5000), [[1.0]], [w])
    with pytest.raises(ValueError, match="at most 100,000 variables"):
        ox.SGD().build([w] * (MAX_VARIABLES + 1))
    with pytest.raises(ValueError, match="at most 16"):
        ox.SGD(guards=[ox.guards.SkipNonFinite()] * 17)
    many_means = staticmethod(lambda g, w, state, h: sum(rules.row_mean(g + i) for i in range(17)))
    with pytest.raises(ValueError, match="more than 16 means"):
        apply(type("Means", (ox.Optimizer,), {"rule": many_means})(), [[1.0]], [w])
    assert w.numpy() == 1


@pytest.mark.parametrize(("place", "is_scaled"), [("run", False), ("_constrain", True)])
def test_ctrl_c_waits_for_the_end_of_an_eager_step(place, is_scaled, lowering, monkeypatch):
    signal.signal(signal.SIGINT, signal.default_int_handler)  # A job in the background starts with it ignored.
    w, inner = variable([0]), ox.SGD(1, 0.5)
    optimizer, owner = ox.LossScaleOptimizer(inner, 8) if is_scaled else inner, Phase if place == "run" else Stepper
    optimizer.build([w])
    original = getattr(owner, place)
    monkeypatch.setattr(owner, place, lambda *given: (original(*given), signal.raise_signal(signal.SIGINT))[0])
    with pytest.raises(KeyboardInterrupt):
        apply(optimizer, [[1 if optimizer is inner else 8]], [w])
    state = inner.state_dict()
    assert (w.numpy(), state["iterations"], state["variables"][0]["counts"]["updates"]) == (-1, 1, 1)
    assert signal.getsignal(signal.SIGINT) is signal.default_int_handler


def test_an_optimizer_is_freed_with_its_model_after_fit():
    model = small_model()
    model.compile(ox.Adam(), "mse")
    fit(model)
    reference = weakref.ref(model.optimizer)
    del model
    gc.collect(), gc.collect()
    assert reference() is None
