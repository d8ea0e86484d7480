"""`release_gradients`. The ordinary step, which the other tests hold to Keras's, gives the expected values."""

import functools
import signal
import weakref

import keras
import numpy as np
import pytest
from helpers import KERAS_VERSION, assert_close, assert_same_bits, no_warning, policy, snapshot, summary_of, updates_of
from keras import layers

import keras_optx as ox
from keras_optx.lowering import turns

pytestmark = [pytest.mark.only("torch"), pytest.mark.filterwarnings("ignore:Gradients do not exist")]
IDS = np.random.default_rng(0).integers(0, 12, (24, 3))
TARGETS = np.random.default_rng(1).normal(size=(24, 12)).astype("float32")


@pytest.fixture(autouse=True)
def small_parts(monkeypatch):
    monkeypatch.setattr(turns, "BYTES_PER_PART", 1)


class Tangled(keras.Model):
    """It has a table, tied weights, a constraint, a layer that is never used and one that is used on some steps."""

    def __init__(self, **kwargs):
        keras.utils.set_random_seed(0)
        super().__init__(**kwargs)
        self.table, self.tied = layers.Embedding(12, 8), layers.Embedding(12, 8)
        self.twice = layers.Dense(8, "tanh", kernel_constraint=keras.constraints.MaxNorm(1))
        self.sometimes, self.never = layers.Dense(8), layers.Dense(8)
        for layer in self.layers:
            layer.build((None, 8))
        self.built = True

    def call(self, ids):
        x = self.twice(self.twice(keras.ops.mean(self.table(ids) + self.tied(ids), 1)))
        x = self.sometimes(x) if ids.device.type == "cpu" and ids[0, 0] % 2 else x
        return keras.ops.matmul(x, keras.ops.transpose(self.tied.embeddings))


def fitted(optimizer, model=None, **arguments):
    model = model or Tangled()
    model.compile(optimizer, "mse")
    model.fit(IDS, TARGETS, 4, shuffle=False, verbose=0, **arguments)
    return model


def loss_of(model, i=0):
    return (model(IDS[i : i + 4]) - keras.ops.array(TARGETS[i : i + 4])).square().mean()


def everything(model, optimizer=None):
    return snapshot([*model.trainable_weights, *(optimizer or model.optimizer).variables])


RECIPES = {
    "plain": ox.AdamW,
    "groups": lambda **own: ox.Lamb(
        keras.optimizers.schedules.CosineDecay(0.1, 6), groups=[ox.Group("bias", lr_multiplier=3)], **own
    ),
    "narrow": lambda **own: ox.LazyAdam(slot_dtype="8bit", use_ema=True, ema_overwrite_frequency=2, **own),
    "guards": lambda **own: ox.SGD(
        0.1, 0.9, clipnorm=0.02, guards=[ox.guards.SkipOnValue(0.01, scope="variable")], **own
    ),
    "accumulated": lambda **own: ox.Adam(gradient_accumulation_steps=2, track_grad_norm=True, **own),
    "wrapped": lambda **own: ox.Lookahead(ox.RAdam(**own), sync_period=2),
    "matrices": lambda **own: ox.Muon(**own),
}


@pytest.mark.parametrize("make", RECIPES.values(), ids=RECIPES)
def test_fit_gives_what_the_ordinary_step_does(make, lowering, table_size):
    ours, plain = fitted(make(release_gradients=True)), fitted(make())
    assert ours.optimizer.lowering == lowering
    assert "inside the backward pass" in summary_of(ours.optimizer)
    assert "`release_gradients` is off" in summary_of(plain.optimizer)
    assert all(v.value.grad is None for v in ours.trainable_weights)
    assert_same_bits(snapshot(ours.weights), snapshot(plain.weights))
    assert updates_of(ours.optimizer) == updates_of(plain.optimizer)
    assert ours.optimizer.stats() == pytest.approx(plain.optimizer.stats())
    assert_close(ours.optimizer.variables, snapshot(plain.optimizer.variables))


@pytest.mark.parametrize("ending", ["apply", "step"])
def test_a_loop_of_ones_own_may_change_its_gradients_and_needs_no_zero_grad(ending):
    import torch

    def run(is_released):
        model, optimizer = Tangled(), ox.SGD(0.1, 0.9, release_gradients=is_released)
        optimizer.build(variables := model.trainable_weights)
        for i in range(4):
            loss_of(model, i).backward()
            if i > 1:
                loss_of(model, i + 4).backward()
                torch.nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            if is_released and ending == "step":
                optimizer.step()
            else:
                optimizer.apply([v.value.grad for v in variables], variables)
            if not is_released:
                model.zero_grad()
        return snapshot(variables)

    with pytest.warns(UserWarning, match="`release_gradients` has no effect.*minimize"):
        assert_same_bits(run(True), run(False))


def test_so_may_a_train_step_of_ones_own():
    import torch

    class Clipping(Tangled):
        def train_step(self, data):
            self.zero_grad()
            (loss := self.compute_loss(y=data[1], y_pred=self(data[0]))).backward()
            torch.nn.utils.clip_grad_norm_(self.parameters(), 0.01)
            self.optimizer.apply([v.value.grad for v in self.trainable_weights], self.trainable_weights)
            return {"loss": loss}

    with pytest.warns(UserWarning, match="`release_gradients` has no effect"):
        ours = fitted(ox.SGD(0.5, release_gradients=True), Clipping())
    assert_close(ours.weights, snapshot(fitted(keras.optimizers.SGD(0.5), Clipping()).weights))


def test_minimize_gives_what_the_ordinary_step_does():
    def run(is_released):
        model, optimizer = Tangled(), ox.Adam(0.1, loss_scale_factor=4, release_gradients=is_released)
        loss_of(model).backward()  # What it leaves in `.grad` is no part of the next step.
        losses = [optimizer.minimize(functools.partial(loss_of, model, i), model.trainable_weights) for i in range(4)]
        assert ("inside the backward pass" in summary_of(optimizer)) == is_released
        return [*everything(model, optimizer), np.array(list(map(float, losses)))]

    with no_warning("release_gradients"):
        assert_same_bits(run(True), run(False))


class Block(keras.Layer):
    def __init__(self, wrap):
        super().__init__()
        self.dense, self._wrap = layers.Dense(12, "tanh", use_bias=False), wrap

    def build(self, shape):
        self.dense.build(shape)

    def call(self, x):
        return self._wrap(self.dense)(x)


@pytest.mark.parametrize("way", ["fit", "minimize", "remat", "mixed_bfloat16"])
def test_few_gradients_are_alive_at_once_from_the_first_step(way):
    with policy(way if way.startswith("mixed") else "float32"):
        blocks = [Block(keras.remat if way == "remat" else lambda layer: layer) for _ in range(10)]
        model = keras.Sequential([keras.Input((3,)), *blocks])
    made, alive, optimizer = [], [], ox.Adam(release_gradients=True)

    def note(x):
        made.append(weakref.ref(x.grad))
        alive.append(sum(gradient() is not None for gradient in made))

    for variable in model.trainable_weights:
        variable.value.register_post_accumulate_grad_hook(note)
    if way == "minimize":
        for _ in range(6):
            optimizer.minimize(lambda: loss_of(model), model.trainable_weights)
    else:
        fitted(optimizer, model)
    assert len(alive) == 60
    assert max(alive) <= 2


def _read_by_gradient(x, model):
    @keras.ops.custom_gradient
    def identity(x):
        return x * 1, lambda *args, upstream: upstream @ model.high.kernel.value

    return identity(x)


def _read_by_hook(x, model):
    if x.requires_grad:
        x.register_hook(lambda gradient: gradient @ model.high.kernel.value)
    return x


def _reentrant(x, model):
    from torch.utils.checkpoint import checkpoint

    for _ in range(2):
        x = checkpoint(model.high, x, use_reentrant=True)
    return x


def _with_own_backward(x, model):
    if x.requires_grad:
        model.high(x.detach()).sum().backward()
    return x


stop = keras.ops.stop_gradient
LATE_READS = {
    "stop_gradient": lambda x, model: x @ stop(model.high.kernel),
    "data": lambda x, model: x @ model.high.kernel.value.data,
    "an older alias": lambda x, model: x @ model.aliases[0],
    "remat": lambda x, model: keras.remat(lambda x: x @ stop(model.high.kernel))(x),
    "remat of a product": lambda x, model: keras.remat(lambda x: x @ stop(model.high.kernel * 2))(x),
    "remat of a mask": lambda x, model: keras.remat(lambda x: x @ (model.high.kernel > 0).float())(x),
    "custom gradient": _read_by_gradient,
    "hook": _read_by_hook,
    "reentrant checkpoint": _reentrant,
    "another backward pass": _with_own_backward,
}


@pytest.mark.parametrize("middle", LATE_READS.values(), ids=LATE_READS)
def test_a_weight_waits_for_the_part_of_the_backward_pass_that_reads_it(middle):
    class Reading(keras.Model):
        def __init__(self):
            keras.utils.set_random_seed(0)
            super().__init__()
            self.low, self.high = layers.Dense(12, "tanh"), layers.Dense(12)
            self.low.build((None, 3)), self.high.build((None, 12))
            self.aliases, self.built = [self.high.kernel.value.detach()], True

        def call(self, x):
            return self.high(middle(self.low(x / 12), self))

    ours, theirs = fitted(ox.SGD(0.5, release_gradients=True), Reading()), fitted(keras.optimizers.SGD(0.5), Reading())
    assert_close(ours.weights, snapshot(theirs.weights))


@pytest.mark.skipif(KERAS_VERSION < (3, 16), reason="This Keras takes one step at a time on PyTorch.")
def test_several_steps_of_one_execution_are_each_released():
    (ours := Tangled()).compile(ox.Adam(release_gradients=True), "mse", steps_per_execution=4)
    ours.fit(IDS, TARGETS, 4, shuffle=False, verbose=0)
    assert "inside the backward pass" in summary_of(ours.optimizer)
    assert_same_bits(everything(ours), everything(fitted(ox.Adam())))


def test_other_backward_passes_leave_a_compiled_model_alone():
    model = fitted(ox.Adam(release_gradients=True))
    before = everything(model)
    loss_of(model).backward()
    assert_same_bits(everything(model), before)
    assert model.twice.kernel.value.grad is not None


def test_layers_are_frozen_and_unfrozen_and_the_run_resumes(tmp_path):
    ends = []
    for is_released in (True, False):
        model = Tangled()
        model.twice.trainable = False
        fitted(ox.Adam(release_gradients=is_released), model)
        model.twice.trainable, model.table.trainable = True, False
        model.fit(IDS, TARGETS, 4, shuffle=False, verbose=0)
        model.save(tmp_path / "model.keras")
        model = keras.saving.load_model(tmp_path / "model.keras", {"Tangled": Tangled})
        model.fit(IDS, TARGETS, 4, shuffle=False, verbose=0)
        assert model.optimizer.release_gradients is is_released
        ends.append(everything(model))
    assert_same_bits(*ends)


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda **own: ox.Adam(global_clipnorm=1, **own), "`global_clipnorm`.* Use `clipnorm`"),
        (lambda **own: ox.Adam(guards=[ox.guards.SkipNonFinite()], **own), 'scope="variable"'),
        (lambda **own: ox.Adam(guards=[ox.guards.ClipNorm(1, scope="group")], **own), "ClipNorm"),
        (lambda **own: ox.Adam(manual_accumulation=True, **own), "gradient_accumulation_steps"),
        (lambda **own: ox.LossScaleOptimizer(ox.Adam(**own)), "loss scaling.*mixed_bfloat16"),
        (ox.Prodigy, "Prodigy"),
    ],
)
def test_what_needs_every_gradient_is_refused(make, message):
    model = Tangled()
    before = snapshot(model.weights)
    with pytest.raises(ValueError, match=f"release_gradients.*{message}"):
        fitted(make(release_gradients=True), model)
    assert_same_bits(snapshot(model.weights), before)


def test_so_is_what_comes_later_or_from_outside(monkeypatch):
    model = fitted(ox.Adam(release_gradients=True))
    before, model.optimizer.global_clipnorm = snapshot(model.weights), 1.0
    with pytest.raises(ValueError, match="global_clipnorm"):
        model.train_on_batch(IDS, TARGETS)
    model.optimizer.global_clipnorm = None
    with pytest.raises(ValueError, match="`accumulate`"):
        model.optimizer.accumulate([keras.ops.ones(8)], [model.twice.bias])
    with policy("mixed_float16"), pytest.raises(ValueError, match="loss scaling"):
        Tangled().compile(ox.Adam(release_gradients=True))
    monkeypatch.setattr(ox.interface.backend.placement, "has_other_processes", lambda: True)
    with pytest.raises(ValueError, match="replicas.*shard_state"):
        model.train_on_batch(IDS, TARGETS)
    assert_same_bits(snapshot(model.weights), before)


def test_step_says_what_it_needs():
    w, optimizer = keras.Variable([1.0]), ox.SGD(release_gradients=True)
    (w * w).sum().backward()
    with pytest.raises(RuntimeError, match="release_gradients.*optimizer.build"):
        optimizer.step()


def test_ctrl_c_in_fit_waits_for_the_end_of_the_step():
    ours, plain = Tangled(), Tangled()
    ours.twice.kernel.value.register_hook(lambda _: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt):
        fitted(ox.Adam(release_gradients=True), ours)
    plain.compile(ox.Adam(), "mse")
    plain.train_on_batch(IDS[:4], TARGETS[:4])
    assert_same_bits(everything(ours), everything(plain))
