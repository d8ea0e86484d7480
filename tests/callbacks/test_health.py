"""What a run tells of its variables, and how it recovers."""

import keras
import numpy as np
import pytest
import runs
import table
from helpers import (
    BACKEND,
    KERAS_VERSION,
    Sparse,
    apply,
    assert_close,
    assert_same_bits,
    fit,
    no_warning,
    policy,
    recorded_jobs,
    small_data,
    small_model,
    snapshot,
    variable,
)

import keras_optx as ox
from keras_optx.callbacks import LogStats, UseAverage

TRACKED = {
    "AdamW": lambda **more: ox.AdamW(0.1, global_clipnorm=1.0, **more),
    "lazy": lambda **more: ox.Adam(0.1, lazy=True, slot_dtype="8bit", **more),
    "Muon": lambda **more: ox.Muon(0.1, flatten=True, **more),
    "SGD": lambda **more: ox.SGD(0.1, **more),
    "Lookahead": lambda **more: ox.Lookahead(ox.Lamb(0.1), 2, **more),
    "Adafactor": lambda **more: ox.Adafactor(0.1, **more),
}


def _said(caught):
    return [str(warning.message) for warning in caught if warning.category is UserWarning]


@pytest.mark.exhaustive("jax", "tensorflow")
@pytest.mark.parametrize("make", TRACKED.values(), ids=TRACKED)
@pytest.mark.sampled(4)
def test_the_norms_are_numpys_and_the_step_is_the_same(make, lowering, table_size):
    weights, gradients = table.stream([(5, 4), (3,), (9, 2)], [2], 2)
    variables, untracked = ([variable(w, name=f"w{i}") for i, w in enumerate(weights)] for _ in range(2))
    optimizer, plain = make(track_variables=True, groups=[ox.Group(variables[:2], name="dense")]), make()
    for step in gradients:
        before = snapshot(variables)
        apply(optimizer, step, variables), apply(plain, step, untracked)
    assert_close(variables, snapshot(untracked), 1e-6)
    dense = [g.dense((9, 2)) if isinstance(g, Sparse) else g for g in step]
    sizes = {"grad_norm": dense, "weight_norm": snapshot(variables)}
    sizes["update_norm"] = [new - old for new, old in zip(snapshot(variables), before, strict=True)]
    by_variable, by_group = optimizer.stats(by="variable"), optimizer.stats(by="group")
    for key, arrays in sizes.items():
        expected = list(map(np.linalg.norm, arrays))
        assert [by_variable[v.path][key] for v in variables] == pytest.approx(expected, 1e-4)
        assert [by_group[name][key] for name in ("dense", "default")] == pytest.approx(
            [np.hypot(*expected[:2]), expected[2]], 1e-4
        )
    assert optimizer.lowering == lowering


@pytest.mark.once
def test_tracking_adds_no_pass_and_leaves_muon_native(native):
    def jobs(make, **arguments):
        with recorded_jobs() as found:
            apply(make(**arguments), [np.ones((3, 4))], [variable(np.ones((3, 4)))])
        return found

    for name in ("AdamW", "SGD", "Muon"):
        assert len(tracked := jobs(TRACKED[name], track_variables=True)) == len(jobs(TRACKED[name]))
    assert ox.ir.cutting.cut(tracked[0].program, {0, 1}).is_late == [False, True]


def test_non_finite_steps_are_counted_for_each_variable_and_saved(lowering, scaling):
    def make():
        return scaling(ox.SGD(0.1, track_variables=True, guards=[ox.guards.SkipNonFinite()]))

    variables, optimizer = [variable([1.0], name=name) for name in "abc"], make()
    for step in ([1, 1, 1], [1, 1, 1], [1, np.nan, 1], [np.inf, np.nan, None]):
        apply(optimizer, [None if g is None else [g] for g in step], variables)
    (restored := make()).build(variables)
    restored.load_state_dict(optimizer.state_dict())
    found = [(own["non_finite_steps"], own["first_non_finite_step"]) for own in restored.stats(by="variable").values()]
    is_scaled = hasattr(optimizer, "inner_optimizer")  # It does not count the steps that it skips.
    assert found == [(1, 2 if is_scaled else 3), (2, 2), (0, None)]


@pytest.mark.once
def test_stats_by_name_need_tracking():
    with pytest.raises(ValueError, match="track_variables=True"):
        ox.SGD().stats(by="variable")
    with pytest.raises(ValueError, match="`by`"):
        ox.SGD(track_variables=True).stats(by="layer")


@pytest.mark.once
def test_the_warning_names_the_first_bad_step_and_its_variables_or_else_the_limits():
    variables = [variable([1.0], name=name) for name in ("low", "middle", "top")]
    guards = [ox.guards.SkipNonFinite(), ox.guards.SkipOnNorm(5.0), ox.guards.ClipNorm(1.0)]
    optimizer = ox.SGD(0.1, guards=guards)
    with pytest.warns(UserWarning, match=r"not finite\. That began at step 3,.* are 'middle', 'low'\.") as caught:
        for step in [[1, 1, 1]] * 3 + [[np.nan, np.inf, 1]] + [[np.nan] * 3] * 96:
            apply(optimizer, np.reshape(step, (3, 1)), variables)
    assert [("limit" in said, "ClipNorm" in said) for said in _said(caught)] == [(False, False)]
    with pytest.warns(UserWarning, match=r"by the guards \[SkipOnNorm[^]]*\)\], though.*no limit is too low"):
        for step in [[1, 1, 1]] + [[9, 9, 9]] * 99:
            apply(optimizer, np.reshape(step, (3, 1)), variables)


@pytest.mark.once
def test_a_collapsed_loss_scale_says_so_once_and_never_reaches_zero():
    w, optimizer = variable([1.0]), ox.LossScaleOptimizer(ox.SGD(0.1))
    with pytest.warns(UserWarning) as caught:
        for g in [1.0, np.nan] * 200 + [0.0]:
            apply(optimizer, [[g * float(optimizer.dynamic_scale.numpy())]], [w])
    assert ["collapsed" in said for said in _said(caught)] == [True]
    assert_close([w], [[1 - 200 * 0.1]], 1e-4)


@pytest.mark.once
def test_a_schedule_that_ends_long_before_the_run_says_so():
    def trained(decay_steps):
        model = small_model()
        model.compile(
            ox.SGD(keras.optimizers.schedules.CosineDecay(0.1, decay_steps), gradient_accumulation_steps=3), "mse"
        )
        fit(model, 10)

    with pytest.warns(UserWarning, match="stopped learning.*run has 30 steps.*counts batches") as caught:
        trained(10)
    assert len(_said(caught)) == 1
    with no_warning("stopped learning"):
        trained(28)


@pytest.mark.once
def test_an_optimizer_that_has_been_replaced_says_nothing_of_the_next_run():
    model, first = small_model(), ox.SGD(keras.optimizers.schedules.CosineDecay(0.1, 3))
    with no_warning("stopped learning"):
        for optimizer, epochs in ((first, 1), (ox.SGD(), 10)):
            model.compile(optimizer, "mse")
            fit(model, epochs)
    assert [int(own.iterations.numpy()) for own in (first, model.optimizer)] == [3, 30]


def test_a_plateau_rescales_a_schedule_and_that_is_saved(tmp_path):
    def schedule():
        return keras.optimizers.schedules.PolynomialDecay(0.1, 20, 0.01)

    model, stock = small_model(), small_model()
    groups = [ox.Group("low", lr_multiplier=2.0), ox.Group("head", learning_rate=schedule())]
    model.compile(ox.SGD(schedule(), groups=groups), "mse")
    fit(model, 2, callbacks=[keras.callbacks.ReduceLROnPlateau("loss", 0.25, patience=1, min_delta=9)])
    assert float(model.optimizer.learning_rate) == pytest.approx(0.25 * float(schedule()(6)))
    model.save(tmp_path / "model.keras")
    fit(loaded := keras.models.load_model(tmp_path / "model.keras"))
    stock.compile(keras.optimizers.SGD(1.0), "mse")
    for step, batch in enumerate(3 * list(zip(*(np.split(part, 3) for part in small_data()), strict=True))):
        before, scale = stock.get_weights(), 0.25 if step >= 6 else 1
        stock.train_on_batch(*batch)
        rates = np.repeat([2 * scale, scale, 1], 2) * float(schedule()(step))
        stock.set_weights([w + r * (new - w) for w, r, new in zip(before, rates, stock.get_weights(), strict=True)])
    assert_close(loaded.weights, stock.get_weights())


@pytest.mark.once
def test_the_scale_of_a_schedule_moves_with_the_state_and_needs_a_rate_to_scale():
    def built():
        (optimizer := ox.SGD(ox.schedules.Warmup(0.1, 1))).build([w])
        return optimizer

    w = variable([1.0])
    first, by_dict, by_list = built(), built(), built()
    with pytest.raises(ValueError, match="schedule that is now at 0"):
        first.learning_rate = 0.5
    apply(first, [[1.0]], [w])
    first.learning_rate = 0.5
    by_dict.load_state_dict(first.state_dict()), by_list.set_weights(snapshot(first.variables))
    by_config = ox.SGD.from_config(first.get_config())
    by_config.iterations.assign(1)
    assert [float(other.learning_rate) for other in (by_dict, by_list, by_config)] == pytest.approx([0.5] * 3)
    first.learning_rate = ox.schedules.Warmup(0.2, 1)
    assert float(first.learning_rate) == pytest.approx(0.2)


def test_the_logs_tensorboard_and_the_picture(tmp_path, capsys):
    from matplotlib.figure import Figure
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
    from tensorboard.util.tensor_util import make_ndarray

    with policy("mixed_float16"):
        model = small_model()
        model.compile(ox.LossScaleOptimizer(ox.SGD(0.1), 8.0), "mse")
    stats = LogStats(by="variable", log_dir=tmp_path)
    history = model.fit(*small_data(), batch_size=8, epochs=2, verbose=1, callbacks=[stats]).history
    kernel, events = model.layers[1].kernel, EventAccumulator(str(tmp_path), {"tensors": 0}).Reload()
    assert history[f"weight_norm/{kernel.path}"][-1] == pytest.approx(np.linalg.norm(kernel.numpy()))
    for tag in (f"update_norm/{kernel.path}", "loss_scale"):
        assert [event.step for event in events.Tensors(tag)] == [1, 2, 3, 4, 5, 6]
        assert [make_ndarray(event.tensor_proto) for event in events.Tensors(tag)[2::3]] == pytest.approx(history[tag])
    assert history["loss_scale"] == [8, 8]
    assert "kernel" not in capsys.readouterr().out
    axes = stats.plot("update_norm", Figure().subplots())
    assert [label.get_text() for label in axes.get_yticklabels()] == [v.path for v in model.weights]
    mesh, last = axes.collections[0], history[f"update_norm/{kernel.path}"][-1]
    assert mesh.get_array()[2, -1] == pytest.approx(np.clip(last, *mesh.get_clim()))


@pytest.mark.only("tensorflow", "torch")
def test_callbacks_serve_the_optimizers_of_a_gan():
    model, plain = runs.Adversaries(), runs.Adversaries()
    with pytest.raises(TypeError, match="`optimizer=`"):
        fit(model, callbacks=[LogStats()])
    logs = [LogStats(by="variable", optimizer=optimizer) for optimizer in (model.of_maker, model.of_judge)]
    history = fit(model, 2, callbacks=[*logs, UseAverage(optimizer=model.of_maker)]).history
    assert f"{model.of_judge.name}/grad_norm/{model.judge.weights[0].path}" in history
    assert history[f"{model.of_maker.name}/learning_rate"] == pytest.approx([0.05] * 2)
    fit(plain, 2)
    with plain.of_maker.averaged():
        assert_close(model.weights, plain.get_weights())
    fit(model), fit(plain)
    assert_close(model.weights, plain.get_weights())


def test_update_batch_norm_matches_pytorchs_update_bn():
    torch = pytest.importorskip("torch")  # `nox -s latest` has one backend.

    keras.utils.set_random_seed(0)
    norms = [keras.layers.BatchNormalization(epsilon=1e-5, trainable=i < 2) for i in range(3)]
    dense, (x, _) = keras.layers.Dense(3, "tanh", use_bias=False), small_data()
    model = keras.Sequential([keras.Input((4,)), norms[0], dense, norms[1], keras.layers.Dropout(0.5), norms[2]])
    norms[0].moving_mean.assign(np.full(4, np.nan))
    peer = torch.nn.Sequential(torch.nn.BatchNorm1d(4), torch.nn.Linear(4, 3, False), torch.nn.Tanh())
    peer.append(torch.nn.BatchNorm1d(3))[1].weight.data = torch.tensor(dense.get_weights()[0].T)
    torch.optim.swa_utils.update_bn(torch.tensor(x).split(8), peer)
    untouched = [v for v in model.variables if not any(v is own for n in norms[:2] for own in n.weights[2:])]
    before = snapshot(untouched)
    with pytest.warns(UserWarning, match="1 batches of `x` gave no finite"):
        ox.update_batch_norm(model, np.concatenate([x[:8] * np.nan, x]), batch_size=8)
    for ours, theirs in zip(norms, peer[::3], strict=False):  # PyTorch keeps the unbiased variance, and Keras does not.
        assert_close(ours.weights[2:], [theirs.running_mean.numpy(), theirs.running_var.numpy() * 7 / 8])
    assert_same_bits(snapshot(untouched), before)
    assert model.predict(x, verbose=0).shape == (24, 3) and norms[0].momentum == 0.99


def _only_normalizing(cls=keras.Model):
    inputs = keras.Input((4,))
    return cls(inputs, (norm := keras.layers.BatchNormalization())(inputs)), norm


@pytest.mark.parametrize(("count", "steps_per_execution"), [(33, 1), (98, 2)])
@pytest.mark.sampled(2)
def test_update_batch_norm_counts_batches_by_their_size(count, steps_per_execution):
    (model, norm), (x, _) = _only_normalizing(), small_data(count)
    x[-1] += 3
    model.compile(steps_per_execution=1 if BACKEND == "torch" and KERAS_VERSION < (3, 16) else steps_per_execution)
    ox.update_batch_norm(model, x, batch_size=32)
    assert_close([norm.moving_mean], [x.mean(0)])
    np.testing.assert_allclose(norm.moving_variance.numpy(), x.var(0), rtol=0.05)


@pytest.mark.once
def test_update_batch_norm_counts_only_what_a_mask_lets_through():
    norm, x = keras.layers.BatchNormalization(), small_data(32)[0].reshape(4, 8, 4)
    x[2:, 1:] = 0
    ox.update_batch_norm(keras.Sequential([keras.Input((8, 4)), keras.layers.Masking(), norm]), x, batch_size=2)
    assert_close([norm.moving_mean], [x[x.any(-1)].mean(0)])


def test_update_batch_norm_lets_the_model_prepare_its_data_and_work_on_its_predictions():
    class Classifier(keras.Model):
        def predict_step(self, *arguments):
            result = super().predict_step(*arguments[:-1], keras.tree.flatten(arguments[-1])[0] * 2)
            is_stateless = len(arguments) == 2
            return (keras.ops.argmax(result[0], -1), result[1]) if is_stateless else keras.ops.argmax(result, -1)

        def predict(self, *args, **kwargs):
            return np.array(list("abcd"))[super().predict(*args, **kwargs)]

    (model, norm), (x, _) = _only_normalizing(Classifier), small_data()
    ox.update_batch_norm(model, x, batch_size=24)
    assert_close(norm.weights[2:], [2 * x.mean(0), 4 * x.var(0)])
    assert list(model.predict(x, verbose=0)) == ["abcd"[i] for i in ((x - x.mean(0)) / x.std(0)).argmax(-1)]
