"""`keras.distribution` on JAX, over four CPU devices."""

import pytest
from forks import run_python

pytestmark = pytest.mark.only("jax")


def test_data_and_model_parallel_match_one_device_and_shard_the_slots():
    code = """
        import keras, numpy as np, recommender, keras_optx as ox
        from keras import distribution as d

        recommender.ROWS, recommender.WIDTH, recommender.TABLE = 24, 4, np.resize(recommender.TABLE, (24, 4))

        def train(distribution):
            d.set_distribution(distribution)
            optimizer = ox.Adagrad(
                0.1, groups=[ox.Group("table", rowwise=True, lazy=True, l2=0.1)], guards=[ox.guards.ClipNorm(0.7)],
                gradient_accumulation_steps=2, use_ema=True,
            )
            model = recommender.model(compiled_with=optimizer)
            model.jit_compile = True
            recommender.fit(model)
            assert optimizer.lowering == ("xla" if distribution else "native-cpu")
            assert optimizer._engine.store.listed()[0].has_been_sparse
            return model

        layouts = d.LayoutMap(d.DeviceMesh((2, 2), ["batch", "model"]))
        layouts[".*table.*"], layouts[".*head.*kernel"] = ("model", None), ("model", None)
        expected = train(None).get_weights()
        for distribution in (d.DataParallel(), d.ModelParallel(layout_map=layouts, batch_dim_name="batch")):
            model = train(distribution)
            for actual, wanted in zip(model.get_weights(), expected, strict=True):
                np.testing.assert_allclose(actual, wanted, atol=1e-5)
        for slot in model.optimizer.variables:
            if "embeddings" in slot.name or "kernel" in slot.name:
                print(slot.value.addressable_shards[0].data.shape, end="")
    """
    flags = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    assert run_python(code, XLA_FLAGS=flags) == "(12,)(12, 4)(12, 4)(12,)" + "(4, 1)" * 3
