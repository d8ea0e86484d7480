"""A test that takes 10 GB of memory, and so must not run beside others."""

import pytest
from forks import run_python


@pytest.mark.only("tensorflow")
@pytest.mark.slow
def test_a_table_of_more_than_two_billion_elements():
    output = run_python(
        """
        import tensorflow as tf, keras_optx as ox
        rows = 2**30 + 1
        table = tf.Variable(lambda: tf.zeros([rows, 2]))
        for lowering in ("native", "portable"):
            ox.set_lowering(lowering)
            ox.SGD(1).apply([tf.IndexedSlices(tf.ones([1, 2]), tf.constant([rows - 1], "int64"))], [table])
            print(table[-2:].numpy().tolist(), table[0].numpy().tolist())
        """
    )
    assert output.splitlines() == [f"[[0.0, 0.0], [{w}, {w}]] [0.0, 0.0]" for w in (-1.0, -2.0)]
