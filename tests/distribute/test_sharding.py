"""`shard_state=True`, on each backend's data parallelism."""

import keras
import numpy as np
import pytest
from forks import on_two_processes, run_python
from helpers import (
    BACKEND,
    KERAS_VERSION,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    needs_processes,
    small_model,
    snapshot,
    variable,
)

import keras_optx as ox

IDS = np.random.default_rng(0).integers(0, 24, (32, 2))
TARGETS = np.sin(IDS.sum(axis=1, keepdims=True)).astype("float32")
FEATURES = {"use_ema": True, "ema_momentum": 0.5, "gradient_accumulation_steps": 2, "slot_dtype": "8bit"}


def compiled(shard_state, **arguments):
    keras.utils.set_random_seed(0)
    layers = [keras.layers.Embedding(24, 32, name="table"), keras.layers.Flatten()]
    layers += [keras.layers.Dense(units, "tanh") for units in (64, 64, 64, 30, 1)]
    model = keras.Sequential([keras.Input((2,), dtype="int32"), *layers])
    guards = [ox.guards.SkipNonFinite(), ox.guards.ClipNorm(0.3)]
    groups = [ox.Group("table", lazy=True, use_ema=False)]
    model.compile(ox.Lamb(0.01, groups=groups, guards=guards, shard_state=shard_state, **arguments), "mse")
    return model


def trained(model):
    can_swap = model.optimizer.use_ema and KERAS_VERSION >= (3, 15) and BACKEND != "tensorflow"
    swaps = [keras.callbacks.SwapEMAWeights(swap_on_epoch=True)] if can_swap else []
    model.fit(IDS, TARGETS, batch_size=8, shuffle=False, verbose=0, callbacks=swaps)
    return model


def slots_of(model):
    return [slot for record in model.optimizer.state_dict()["variables"] for slot in record["slots"].values()]


def assert_alike(sharded, whole):
    assert sharded.optimizer.stats()["clipped_steps"] > 0
    assert_close(sharded.weights, snapshot(whole.weights), 2e-4)
    assert [slot.shape for slot in slots_of(sharded)] == [slot.shape for slot in slots_of(whole)]


def assert_holds_its_share(held, model, replicas):
    sizes = [sum(slot.nbytes for slot in r["slots"].values()) for r in model.optimizer.state_dict()["variables"]]
    assert 0 < held <= sum(sizes) / replicas + max(sizes) < sum(sizes)


def assert_loads_either_way(sharded, other, path):
    sharded.save_weights(path)
    other.optimizer.build(other.trainable_variables)
    other.load_weights(path)
    assert_same_bits(slots_of(other), expected := slots_of(sharded))
    sharded.optimizer.reset()
    sharded.optimizer.load_state_dict(other.optimizer.state_dict())
    assert_same_bits(slots_of(sharded), expected)


def own_slots(model):
    return [slot for entry in model.optimizer._engine.store.listed() for slot in entry.slots.values()]


def test_on_one_device_it_is_as_if_it_were_off():
    runs = []
    for shard_state in (False, True):
        w, optimizer = variable([1, 2]), ox.Adam(shard_state=shard_state)
        apply(optimizer, [[1, -1]], [w])
        runs.append(snapshot([w, *optimizer.variables[:-1]]))
    assert_same_bits(*runs)
    with pytest.raises(ValueError, match="cannot change once the optimizer is built"):
        optimizer.shard_state = False


@pytest.mark.exhaustive
@pytest.mark.only("tensorflow")
def test_under_mirrored_strategy(tmp_path):
    code = """
        import sys, tensorflow as tf
        cpu = tf.config.list_physical_devices("CPU")[0]
        tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 4)
        import keras, pytest, test_sharding as t

        strategy = tf.distribute.MirroredStrategy([f"CPU:{i}" for i in range(4)])
        with strategy.scope():
            sharded = t.compiled(True, **t.FEATURES)
        t.assert_alike(t.trained(sharded), t.trained(t.compiled(False, **t.FEATURES)))
        for weight in sharded.weights:
            t.assert_same_bits([copy.numpy() for copy in weight.value.values], [weight.numpy()] * 4)
        for device in strategy.extended.worker_devices:
            held = sum(slot.numpy().nbytes for slot in t.own_slots(sharded) if slot.value.device == device)
            t.assert_holds_its_share(held, sharded, 4)
        t.assert_loads_either_way(sharded, t.compiled(False, **t.FEATURES), sys.argv[1])
        sharded.optimizer.summary(print_fn=print)
        with pytest.raises(NotImplementedError, match="UseAverage"):
            sharded.optimizer._model_variables_moving_average
        with tf.distribute.experimental.CentralStorageStrategy(["CPU:0", "CPU:1"]).scope():
            model = t.compiled(True)
            with pytest.raises(NotImplementedError, match="needs `MirroredStrategy`, and this is CentralStorage"):
                model.optimizer.build(model.trainable_variables)
    """
    output = run_python(code, tmp_path / "run.weights.h5")
    assert "Shared out: at most" in output
    assert "native-cpu" in output


@pytest.mark.exhaustive
@pytest.mark.only("jax")
def test_under_data_parallel_on_four_devices(tmp_path):
    code = """
        import sys, jax, keras, pytest, test_sharding as t
        from keras import distribution as d

        whole, other = t.trained(t.compiled(False, **t.FEATURES)), t.compiled(False, **t.FEATURES)
        other.optimizer.build(other.trainable_variables)
        alone, _ = t.soap_with_an_average(False)
        d.set_distribution(d.DataParallel())
        t.assert_close(t.soap_with_an_average(True)[1].weights, alone, 1e-4)
        sharded = t.trained(t.compiled(True, **t.FEATURES))
        t.assert_alike(sharded, whole)
        assert all(weight.value.is_fully_replicated for weight in sharded.weights)
        shards = [shard for slot in t.own_slots(sharded) for shard in slot.value.addressable_shards]
        for device in jax.devices():
            t.assert_holds_its_share(sum(s.data.nbytes for s in shards if s.device == device), sharded, 4)
        t.assert_loads_either_way(sharded, other, sys.argv[1])
        assert not t.own_slots(sharded)[0].value.is_fully_replicated

        d.set_distribution(d.ModelParallel(layout_map=d.LayoutMap(d.DeviceMesh((2, 2), ["batch", "model"]))))
        with pytest.raises(NotImplementedError, match="needs Keras's `DataParallel`"):
            t.trained(t.compiled(True))
    """
    flags = "--xla_force_host_platform_device_count=4 --xla_backend_optimization_level=0"
    run_python(code, tmp_path / "run.weights.h5", XLA_FLAGS=flags)


def _on_two_processes(code, folder):
    return on_two_processes("\n    import test_sharding as t" + code, folder)


@pytest.mark.exhaustive
@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
@pytest.mark.parametrize("how", ["DistributedDataParallel", "DataParallel"])
def test_on_two_processes(how, tmp_path):
    code = f"""
    def trained(model):
        if {how == "DataParallel"}:
            return t.trained(model)
        parallel, loss_fn = torch.nn.parallel.DistributedDataParallel(model), keras.losses.MeanSquaredError()
        for start in range(4 * rank, 32, 8):
            model.zero_grad()
            loss_fn(t.TARGETS[start : start + 4], parallel(t.IDS[start : start + 4])).backward()
            model.optimizer.apply([w.value.grad for w in model.trainable_weights], model.trainable_weights)
        return model

    if {how == "DataParallel"}:
        keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    arguments = t.FEATURES if {how == "DataParallel"} else {{}}
    sharded = trained(t.compiled(True, **arguments))
    t.assert_alike(sharded, trained(t.compiled(False, **arguments)))
    t.assert_holds_its_share(sum(slot.value.nbytes for slot in t.own_slots(sharded)), sharded, 2)
    t.assert_loads_either_way(sharded, t.compiled(False, **arguments), f"{{folder}}/{{rank}}.weights.h5")
    print(sharded.optimizer.lowering, [w.sum() for w in sharded.get_weights()])
    """
    first, second = (output.splitlines()[-1] for output in _on_two_processes(code, tmp_path))
    assert first == second
    assert first.startswith("native-cpu")


@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
def test_two_processes_train_as_stock_keras_does_on_the_whole_batch(tmp_path):
    code = """
    from helpers import fit, small_data, small_model, snapshot

    def compiled(library):
        model = small_model()
        model.compile(library.AdamW(0.05, global_clipnorm=0.5), "mse")
        return model

    fit(stock := compiled(keras.optimizers))
    expected, (x, y), model = snapshot(stock.weights), small_data(), compiled(ox)
    parallel = torch.nn.parallel.DistributedDataParallel(model)
    for start in range(4 * rank, 24, 8):
        model.zero_grad()
        keras.losses.MeanSquaredError()(y[start : start + 4], parallel(x[start : start + 4])).backward()
        model.optimizer.apply([w.value.grad for w in model.trainable_weights], model.trainable_weights)
    t.assert_close(model.weights, expected)

    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    own = [part.reshape(3, 2, 4, -1)[:, rank].reshape(12, -1) for part in (x, y)]
    (other := compiled(ox)).fit(*own, batch_size=4, shuffle=False, verbose=0)
    t.assert_close(other.weights, expected)
    print(model.optimizer.lowering, other.optimizer.lowering)
    """
    assert all(output.endswith("native-cpu native-cpu\n") for output in _on_two_processes(code, tmp_path))


def soap_with_an_average(shard_state):
    model = small_model()
    model.compile(ox.SWA(ox.SOAP(0.01, epsilon=1e-3, precondition_frequency=2, shard_state=shard_state)), "mse")
    fit(model, callbacks=[ox.callbacks.UseAverage()])
    return snapshot(model.weights), model


@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
def test_matrices_and_averages_on_two_processes(tmp_path):
    code = """
    keras.distribution.set_distribution(keras.distribution.DataParallel(auto_shard_dataset=False))
    t.assert_close(t.soap_with_an_average(True)[1].weights, t.soap_with_an_average(False)[0], 1e-4)
    """
    _on_two_processes(code, tmp_path)


@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
def test_a_process_that_dies_leaves_no_other_waiting(tmp_path):
    code = """
    variables, optimizer = [t.variable([1.0]), t.variable([1.0])], ox.Adam(shard_state=True)
    t.apply(optimizer, [[1], [1]], variables)
    torch.distributed.barrier()
    if rank == 1:
        os._exit(0)
    with pytest.raises(RuntimeError, match="peer"):
        t.apply(optimizer, [[1], [1]], variables)
    print("raised", flush=True)
    os._exit(0)
    """
    assert _on_two_processes(code, tmp_path)[0].endswith("raised\n")


@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
def test_a_split_variable_steps_natively_on_its_own_part(tmp_path):
    code = """
    from torch.distributed.tensor import Shard, distribute_tensor
    mesh = torch.distributed.init_device_mesh("cpu", (2,))
    random = np.random.default_rng(0)
    starts, *steps = random.normal(size=(4, 2, 6, 128)).astype("float32")
    cases = (lambda: ox.Lamb(0.1, global_clipnorm=1.0), 1e-6), (lambda: ox.Adam(slot_dtype="8bit"), 5e-4)
    cases += (lambda: ox.Muon(0.01), 1e-5), (lambda: ox.Shampoo(0.01, matrix_epsilon=0.01), 1e-5)
    for make, tolerance in cases:
        whole, split = ([keras.Variable(start) for start in starts] for _ in range(2))
        for axis, w in enumerate(split):
            w._value = torch.nn.Parameter(distribute_tensor(w.value.detach(), mesh, [Shard(axis)]))
        plain, optimizer = make(), make()
        for gradients in map(torch.from_numpy, steps):
            plain.apply(list(gradients), whole)
            optimizer.apply([distribute_tensor(g, mesh, [Shard(axis)]) for axis, g in enumerate(gradients)], split)
        for ours, expected in zip(split, whole):
            np.testing.assert_allclose(ours.value.detach().full_tensor(), expected.numpy(), atol=tolerance)
        state = optimizer.state_dict()
        optimizer.load_state_dict(state)
        slot = optimizer.variables[2].value
        print(optimizer.lowering, tuple(slot.to_local().shape), state["variables"][0]["slots"]["momentum"].shape)
    """
    for output in _on_two_processes(code, tmp_path):
        assert output.splitlines()[-4:] == ["native-cpu (3, 128) (6, 128)"] * 4


@pytest.mark.only("torch")
@pytest.mark.slow
@needs_processes
def test_a_variable_that_is_split_in_strides_counts_whole_in_a_norm(tmp_path):
    code = """
    from torch.distributed.tensor import DTensor
    from torch.distributed.tensor.placement_types import _StridedShard
    mesh = torch.distributed.init_device_mesh("cpu", (2,))

    def split(x):
        own = torch.from_numpy(x).reshape(2, 2, -1, *x.shape[1:])[:, rank].reshape(-1, *x.shape[1:])
        return DTensor.from_local(own.clone(), mesh, [_StridedShard(0, split_factor=2)])

    def stepped(optimizer, start, gradients):
        w = keras.Variable(start)
        w._value = torch.nn.Parameter(split(start))
        for gradient in gradients:
            optimizer.apply([split(gradient)], [w])
            optimizer.load_state_dict(optimizer.state_dict())
        return w.value.detach().full_tensor()

    ones = np.ones(4, "float32")
    np.testing.assert_allclose(stepped(ox.SGD(1.0, global_clipnorm=1.0), ones, [ones]), 0.5)
    start, *steps = np.random.default_rng(0).normal(size=(4, 8, 128)).astype("float32")
    for make, tolerance in (lambda: ox.Lamb(0.1), 1e-6), (lambda: ox.Adam(slot_dtype="8bit"), 5e-4):
        whole, plain = keras.Variable(start), make()
        for gradient in steps:
            t.apply(plain, [gradient], [whole])
        np.testing.assert_allclose(stepped(make(), start, steps), whole.numpy(), atol=tolerance)
    """
    _on_two_processes(code, tmp_path)
