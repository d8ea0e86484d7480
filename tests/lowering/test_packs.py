"""With many variables, TensorFlow is handed all the slots as one argument."""

import copy

import numpy as np
import pytest
from forks import run_python
from helpers import ON_GPU, variable

import keras_optx as ox

pytestmark = [pytest.mark.only("tensorflow"), pytest.mark.skipif(ON_GPU, reason="Slots are packed on a CPU alone.")]
COUNT = 130


def _built():
    variables, optimizer = [variable(np.zeros(2000)) for _ in range(COUNT)], ox.SGD(1, momentum=0.5)
    optimizer.build(variables)
    return optimizer, optimizer.variables[1 + COUNT]


@pytest.mark.parametrize("where", ["beside", "in a function", "in a branch", "in a loop"])
def test_reads_and_writes_of_a_slot_keep_their_order_around_the_step(where, native):
    import tensorflow as tf

    optimizer, slot = _built()

    def step():
        optimizer.apply([tf.ones(2000)] * COUNT)

    def around(run):
        before = slot[-1]
        run()
        after = slot[-1]
        slot.assign_add(tf.ones(2000))
        return tf.stack([before, after])

    inner = tf.function(step, autograph=False)
    ways = {
        "beside": lambda: around(step),
        "in a function": lambda: around(inner),
        "in a branch": lambda: around(lambda: tf.cond(optimizer.iterations >= 0, step, lambda: None)),
        "in a loop": lambda: tf.while_loop(lambda i, _: i < 1, lambda i, _: (i + 1, around(inner)), (0, tf.zeros(2)))[
            1
        ],
    }
    function, expected = tf.function(ways[where], autograph=False).get_concrete_function(), 0.0
    assert len(function.captured_inputs) < COUNT + 20
    for _ in range(10):
        assert function().numpy().tolist() == [expected, expected / 2 + 1]
        expected = expected / 2 + 2


def save_a_step(folder):
    import tensorflow as tf

    module = tf.Module()
    module.optimizer, slot = _built()
    module.weights = [v.value for v in module.optimizer._trainable_variables]

    def step():
        module.optimizer.apply([tf.ones(2000)] * COUNT)
        return slot[0]

    module.step = tf.function(step, autograph=False).get_concrete_function()
    assert len(module.step.captured_inputs) < COUNT + 20
    module.step()
    assert copy.deepcopy(module.optimizer.variables[2]).numpy()[0] == 1
    tf.saved_model.save(module, str(folder), signatures=module.step)


RUN_THE_SAVED_STEP = """
    import sys, tensorflow as tf, keras_optx
    keras_optx.load_ops()
    module = tf.saved_model.load(sys.argv[1])
    print(float(module.step()), float(module.step()), float(module.weights[0][0]))
"""


@pytest.mark.exhaustive
def test_a_step_that_was_traced_with_a_pack_is_saved(native, tmp_path):
    save_a_step(tmp_path)
    assert run_python(RUN_THE_SAVED_STEP, tmp_path) == "1.5 1.75 -4.25\n"
