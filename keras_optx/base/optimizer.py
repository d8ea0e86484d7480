"""The base class: Keras's optimizer interface over the engine."""

import inspect
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, Self

import keras

from keras_optx.engine import Engine, averaging, health, loops, reports, summary
from keras_optx.engine.breakdown import Breakdown
from keras_optx.engine.exclusive import exclusive
from keras_optx.engine.release import Release
from keras_optx.engine.roster import Exclusions, as_list, checked_variables
from keras_optx.engine.stepper import Stepper
from keras_optx.guards import MAX_GUARDS, Guard
from keras_optx.interface import Tensor, Variable, backend, keras_internals
from keras_optx.ir.expression import Value
from keras_optx.saving import configs, weight_files
from keras_optx.saving.state import StateIO
from keras_optx.settings import DEFAULT, RATE, Settings, hyperparameters
from keras_optx.settings.groups import Group, Groups
from keras_optx.settings.hyperparameters import Choice, Flag, Integer, LossScale, Number, Period, Setting
from keras_optx.settings.roles import ByRole, Role
from keras_optx.settings.selection import Selection
from keras_optx.settings.table import rate_scale_in
from keras_optx.state.entry import Entry
from keras_optx.step import declarations
from keras_optx.step.pipeline import Pipeline
from keras_optx.step.plan import Action
from keras_optx.step.rule import Hyperparameters, Slots
from keras_optx.step.stage import UpdateStage
from keras_optx.step.stages import CLIPS, Caution, Clips, CoupledDecay, UpdateScale, WeightAverage, WeightDecay


class Parts(NamedTuple):
    """What an optimizer is made of. They are plain objects, so neither Keras nor TensorFlow walks into them."""

    engine: Engine
    stepper: Stepper
    io: StateIO


def parts_of(optimizer: "Optimizer") -> Parts:
    """The optimizer's parts, for the rest of this package. An attribute could clash with one of a subclass."""
    return Parts(optimizer._engine, optimizer._stepper, optimizer._io)  # noqa: SLF001


def parts_within(*optimizers: Any) -> list[Parts]:
    """The parts of our optimizers among these, and within any loss scaling or `MultiOptimizer` among them."""
    found = (inner for optimizer in optimizers for inner in keras_internals.unwrap_all(optimizer))
    return [parts_of(inner) for inner in dict.fromkeys(found) if isinstance(inner, Optimizer)]


def release_of(optimizer: Any) -> Release:
    return optimizer._release  # noqa: SLF001


def entries_for(optimizer: "Optimizer", action: Action, given: Any) -> tuple[Entry, ...]:
    """The entries of a call's variables. New ones get their state through `build`, which a subclass may override."""
    engine, stepper, io = parts_of(optimizer)
    io.before_training()
    variables: Any = stepper.variables_for(action, given)
    if (entries := stepper.entries_of_last_call(variables)) is not None:
        return entries
    if not optimizer.built or not all(map(engine.store.find, variables)):
        backend.placement.check_context(engine.iterations, list(filter(backend.is_variable, variables)))
        backend.placement.once(lambda: optimizer.build(variables))
    return stepper.enrol(variables)


class Optimizer(UpdateStage, keras.optimizers.Optimizer):
    """The base class of keras-optx's optimizers, which all take these arguments.

    Any number may also be a `LearningRateSchedule`, or a callable that takes no arguments. The *slots* are the arrays
    that an optimizer keeps for each variable, such as Adam's moments, and `t` counts a variable's updates.

    Args:
        learning_rate, weight_decay, clipnorm, clipvalue, global_clipnorm, use_ema, ema_momentum,
            ema_overwrite_frequency, loss_scale_factor, gradient_accumulation_steps, name: As in Keras.
        l2: Coupled decay: `l2 * w` is added to the gradient, after any clipping.
        weight_decay_mode: `"scaled"` decays by `learning_rate * weight_decay * w`, and `"absolute"` by
            `weight_decay * w`.
        update_scale: Multiplies the whole update, decay included.
        gradient_scale: Multiplies the gradient, before anything else.
        lr_multiplier: Multiplies the learning rate. It is meant for groups.
        lazy: Whether an embedding table has only those rows updated that the batch has used.
        groups: A list of `Group`s, which give some variables their own settings. The first that matches one takes it.
        guards: A list from `keras_optx.guards`, which clip bad gradients or skip their steps.
        track_grad_norm: Whether `stats()` gives the gradient's norm even where no clip or guard needs it.
        manual_accumulation: Whether to allocate the accumulators of `accumulate` when building. Its first
            call does so otherwise.
        broadcast_every: Under `tf.distribute`, the number of updates after which `broadcast_variables` runs.
        slot_dtype: `"bfloat16"` halves the slots and `"8bit"` quarters them; both round at random. They default to
            float32, or for a float64 variable to float64.
        seed: The seed of that random rounding.
        shard_state: Under data parallelism, whether each replica holds and steps only its share of the slots.
        cautious: Whether to drop the elements of a step that go against the gradient, and scale up the rest
            by the share that is kept.
        cautious_weight_decay: Whether `weight_decay` spares the elements that the step moves away from 0.
        ema_warmup: Whether the average's momentum starts low: it is `min(ema_momentum, 1 - t**(-2 / 3))`.
        release_gradients: On PyTorch, whether `fit` and `minimize` step each variable as its gradient arrives, and free
            that gradient.
        track_variables: Whether each step measures what `stats(by=...)` tells of each variable.
    """

    built: bool

    # In the order in which they are saved.
    weight_decay = WeightDecay.weight_decay
    clipnorm = Clips.clipnorm
    clipvalue = Clips.clipvalue
    global_clipnorm = Clips.global_clipnorm
    use_ema = WeightAverage.use_ema
    ema_momentum = WeightAverage.ema_momentum
    ema_overwrite_frequency = WeightAverage.ema_overwrite_frequency
    loss_scale_factor = LossScale(per_group=False)
    gradient_accumulation_steps = Period(2, per_group=False)
    l2 = CoupledDecay.l2
    weight_decay_mode = WeightDecay.weight_decay_mode
    update_scale = UpdateScale.update_scale
    gradient_scale = Number("(-inf, inf)")
    lr_multiplier = Number()
    lazy = Flag()
    track_grad_norm = Flag(per_group=False)
    manual_accumulation = Flag(per_group=False)
    broadcast_every = Period(1, per_group=False)
    slot_dtype = Choice(None, "float32", "bfloat16", "8bit")
    seed = Integer(bits=64, per_group=False)
    shard_state = Flag(per_group=False)
    cautious = Caution.cautious
    cautious_weight_decay = WeightDecay.cautious_weight_decay
    ema_warmup = WeightAverage.ema_warmup
    release_gradients = Flag(per_group=False)
    track_variables = Flag(per_group=False)

    def __init__(
        self,
        learning_rate: Any = 0.001,
        weight_decay: Any = None,
        clipnorm: Any = None,
        clipvalue: Any = None,
        global_clipnorm: Any = None,
        use_ema: bool = False,
        ema_momentum: Any = 0.99,
        ema_overwrite_frequency: int | None = None,
        loss_scale_factor: float | None = None,
        gradient_accumulation_steps: int | None = None,
        name: str | None = None,
        *,
        l2: Any = 0.0,
        weight_decay_mode: str = "scaled",
        update_scale: Any = 1.0,
        gradient_scale: Any = 1.0,
        lr_multiplier: Any = 1.0,
        lazy: bool = False,
        groups: Sequence[Group] = (),
        guards: Sequence[Guard] = (),
        track_grad_norm: bool = False,
        manual_accumulation: bool = False,
        broadcast_every: int | None = None,
        slot_dtype: str | None = None,
        seed: int = 0,
        shard_state: bool = False,
        cautious: bool = False,
        cautious_weight_decay: bool = False,
        ema_warmup: bool = False,
        release_gradients: bool = False,
        track_variables: bool = False,
        **kwargs: Any,
    ) -> None:
        given = {**locals(), **kwargs}
        owners = self._owners()
        specs: dict[str, Setting] = {"learning_rate": Number()}
        for owner in reversed(owners):
            specs |= hyperparameters.declared_settings(type(owner))
        values = hyperparameters.completed(type(self).__name__, specs, given)
        self.settle_arguments(values)
        guards = _checked_list(guards, Guard, "guards")
        if len(guards) > MAX_GUARDS:
            raise ValueError(f"Argument `guards` may hold at most {MAX_GUARDS}. Received {len(guards)}.")
        declarations.check_slots(type(self).__name__, [slot for owner in owners for slot in owner.slots], specs)
        pipeline = Pipeline([(guard, guard.arguments()) for guard in guards], owners, owners[0].rule)
        settings = Settings(specs | pipeline.guard_specs, values | pipeline.guard_values, pipeline.full_names)
        if sum(values[clip] is not None for clip in CLIPS) > 1:
            received = ", ".join(f"{clip}={values[clip]}" for clip in sorted(CLIPS))
            raise ValueError(
                f"Only one of `clipnorm`, `clipvalue` and `global_clipnorm` can be set. Received: {received}"
            )
        unknown = {key: value for key, value in kwargs.items() if key not in specs}
        with backend.placement.recurring_names():
            super().__init__(_keras_rate(settings["learning_rate"]), name=name, **unknown)

        self._engine = Engine(self, settings, pipeline, self._variables)
        self._stepper, self._io = Stepper(self._engine), StateIO(self._engine)
        self._release, self._breakdown = Release(self._stepper), Breakdown(self._engine)
        for group in _checked_list(groups, Group, "groups"):
            self.groups.attach(group, added=False)
        self._engine.refresh()
        self._checkpointing = backend.trainer.checkpointing(self._engine, self._io)

    def _owners(self) -> Sequence["Optimizer"]:
        """The optimizer that supplies the rule, and then each wrapper around it, ending with this one."""
        return (self,)

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        if "update_step" in vars(cls):
            raise TypeError(f"{cls.__name__} defines `update_step`, which keras-optx never calls. Define `rule`.")
        declarations.complete(cls)

    def __setattr__(self, name: str, value: Any) -> None:
        declared = getattr(type(self), name, None)
        if not isinstance(declared, Setting | property):
            super().__setattr__(name, value)
        elif "_engine" in vars(self):  # Until then it is Keras's constructor, setting defaults of its own.
            object.__setattr__(self, name, value)

    def get_hyperparameter(self, name: str, variable: Variable = None) -> Any:
        """Returns the hyperparameter of that name. With a `variable`, it is the value in that variable's group."""
        if variable is not None and (entry := self._engine.store.find(variable)):
            return self._engine.settings.get(entry.group, name)
        if name == "learning_rate":
            return self.learning_rate
        return self._engine.settings[name]

    def set_hyperparameter(self, name: str, value: Any) -> None:
        """Sets the hyperparameter of that name, as assigning the attribute does."""
        if name == "learning_rate":
            self.learning_rate = value
        else:
            self._engine.change({(DEFAULT, name): value})

    @staticmethod
    def rule(g: Value, w: Value, state: Slots, h: Hyperparameters) -> Value:
        """Updates the slots in `state`, and returns what is subtracted from the variable."""
        raise NotImplementedError("Define `rule(g, w, state, h)` as a static method.")

    def variable_options(self, variable: Variable) -> Mapping[str, Hashable]:
        """Override this to give the rule plain values for one variable. They are added to `h`, or replace options."""
        return {}

    def role_of(self, variable: Variable) -> Role:
        """Returns what the variable is for, judged by its layer if the model is known, or by its name and shape."""
        entry = self._engine.store.find(variable)
        return entry.role if entry else self._engine.roster.candidates([variable]).roles[0]

    def describe_rule(self, variable: Variable) -> str | None:
        """Override this to have `summary` say how a variable is updated, if that differs between variables."""
        return None

    def last_hyperparameters(self, asked_for: str = "last_hyperparameters") -> Any:
        """What the rule saw as `h` in the last update, outside any group, in plain numbers."""
        return reports.last_update(self._engine, asked_for)

    def bind(self, model: keras.Model) -> Self:
        """Tells the optimizer which model it trains, and returns the optimizer. `compile` does that itself.

        In a loop of your own, groups can then match layers that are still frozen, and are saved by their place in the
        model; and the first `apply` or `minimize` may leave out the variables.
        """
        if not isinstance(model, keras.Model):
            raise TypeError(f"Argument `model` must be a Keras model. Received: model={model!r}")
        self._engine.link.bind(model)
        return self

    # Steps.

    @backend.tracing.untraced
    @exclusive
    def build(self, variables: Sequence[Variable]) -> None:
        """Creates the state of those `variables` that have none yet. The rest keep theirs."""
        engine, known = self._engine, len(self._engine.store.entries)
        entries = engine.roster.enrol(as_list(variables, "variables"))
        self._release.check(entries)
        if not self.built:
            self.built = True
            reports.warn_of_idle_options(engine)
        self._io.after_build([entry for entry in entries if entry.index >= known])

    @backend.tracing.untraced
    def apply(self, grads: Sequence[Any], trainable_variables: Sequence[Variable] | None = None) -> None:
        """Takes a step. The variables may be any, new or not; they default to all that are being trained."""
        self._run(Action.APPLY, grads, trainable_variables)

    @backend.tracing.untraced
    def accumulate(self, grads: Sequence[Any], variables: Sequence[Variable] | None = None) -> None:
        """Adds gradients to the sums that `step` will apply."""
        self._release.check((), accumulates=True)
        self._run(Action.ACCUMULATE, grads, variables)

    @backend.tracing.untraced
    def step(self) -> None:
        """Applies the accumulated sums and clears them. A variable that was given no gradient stays as it is.

        With `release_gradients`, it applies and frees the gradients that `loss.backward()` has left in `.grad`.
        """
        if self._release.is_on:
            return self._release.step()
        if not (entries := self._stepper.accumulating()):
            raise RuntimeError(
                "`step` applies what `accumulate` was given, and that has not been called. Unlike PyTorch's, it does "
                "not read `.grad`, and `zero_grad` does not clear that. Write:\n"
                "    model.zero_grad()\n"
                "    loss.backward()\n"
                "    optimizer.apply([v.value.grad for v in model.trainable_weights], model.trainable_weights)"
            )
        averaging.check_may_step(self._engine)
        self._stepper.gather(Action.STEP, entries, None, self._stepper.run)

    @backend.tracing.untraced
    def zero_grad(self) -> None:
        """Discards the accumulated sums."""
        if entries := self._stepper.accumulating():
            self._stepper.gather(Action.ZERO_GRAD, entries, None, self._stepper.run)

    def minimize(self, loss_fn: Callable[[], Tensor], variables: Sequence[Variable] | None = None) -> Tensor:
        """Takes a step down the gradient of `loss_fn()`, and returns the loss before the step.

        `variables` default, on TensorFlow, to the trainable variables that `loss_fn` uses, and elsewhere to
        those that the optimizer was built with, or its model's.
        """
        return loops.minimize(self, self._engine, self._release, loss_fn, variables)

    def broadcast_variables(self, variables: Sequence[Variable] | None = None) -> None:
        """Gives every replica the first one's values. Every worker calls it, outside `strategy.run`.

        `variables` default to those that are being trained, with all of the optimizer's state.
        """
        if variables is None and not self.built:
            raise ValueError("`broadcast_variables` needs `variables`, or an optimizer that is built.")
        everything = self._engine.variables_of(self._engine.store.listed())
        chosen = everything if variables is None else checked_variables(as_list(variables, "variables"))
        backend.placement.once(lambda: backend.placement.broadcast_variables(chosen))

    def stateless_apply(
        self, optimizer_variables: Sequence[Tensor], grads: Sequence[Tensor], trainable_variables: Sequence[Tensor]
    ) -> tuple[list[Tensor], list[Tensor]]:
        return loops.stateless_apply(self, self._engine, optimizer_variables, grads, trainable_variables)

    def _run(self, action: Action, grads: Sequence[Any], variables: Any) -> None:
        if grads := as_list(grads, "grads"):
            entries = entries_for(self, action, variables)
            if self._release.is_on or self._release.has_begun:
                self._release.apply(entries, grads)
            else:
                self._stepper.gather(action, entries, grads, self._stepper.run)
            health.watch_eager_steps(self._engine)

    @property
    def lowering(self) -> str | None:
        """How the last step ran or was traced, or `None` before the first.

        `"native-cpu"` and `"native-cuda"` mean our own kernels, and `"xla"` and `"plain"` the backend's operations.
        """
        return None if (last := self._stepper.last_lowering) is None else last.name

    # Hyperparameters and groups.

    @property
    def learning_rate(self) -> Any:
        """The rate of the next step. Assigning a number while it follows a schedule rescales that from here on."""
        rate, engine = self._get_current_learning_rate(), self._engine
        if engine.rate_variable is None and keras.ops.is_tensor(rate):  # A trace has to read the scale.
            return rate * backend.cast(rate_scale_in(backend.read(engine.store.table)), backend.dtype_of(rate))
        return rate if engine.settings.rate_scale == 1 else rate * engine.settings.rate_scale

    @learning_rate.setter
    def learning_rate(self, value: Any) -> None:
        variable = self._engine.rate_variable
        if callable(value):
            self._engine.change({RATE: value})
            self._engine.rescale_schedule(1.0)
            self._learning_rate = value
            if variable is not None:
                self._untrack_variable(variable)
        elif variable is None:
            self._engine.rescale_schedule(reports.scale_that_gives(self._engine, value))
            self._engine.note_assignments({RATE: float(value)})
        elif hyperparameters.as_float(value) is None and (keras.ops.is_tensor(value) or backend.is_variable(value)):
            variable.assign(value)
        else:
            self._engine.change({RATE: value})
            variable.assign(backend.constant(self._engine.settings["learning_rate"], variable.dtype))

    @property
    def groups(self) -> Groups:
        return self._engine.groups

    @property
    def guards(self) -> tuple[Guard, ...]:
        return self._engine.guards

    def add_group(self, group: Group, model: keras.Model | None = None) -> Group:
        """Adds a group, which takes its variables from earlier patterns, layers and predicates.

        All state is kept, and new variables start at `t = 1`. With `model`, `fit` takes up the group and any
        layers that have been unfrozen, even in the middle of an epoch.
        """
        return self._engine.add_group(group, model)

    def exclude_from_weight_decay(self, var_list: Any = None, var_names: Sequence[str] | None = None) -> None:
        """Exempts variables from `weight_decay` and `l2` in every group. `var_list` may also be a `role`."""
        if self.built:
            raise ValueError("`exclude_from_weight_decay()` can only be configured before the optimizer is built.")
        names = [var_names] if isinstance(var_names, str) else list(var_names or ())
        listed = [var_list] if isinstance(var_list, ByRole) else list(() if var_list is None else var_list)
        selection = None if var_list is None else Selection(listed, "`var_list`")
        self._engine.roster.exclusions = Exclusions(selection, names)

    # Reporting.

    def stats(self, by: str | None = None) -> dict[str, Any]:
        """`grad_norm`, the last 2-norm before any clip, and the totals `clipped_steps` and `skipped_steps`.

        They cost a pass over the gradients, so they are measured only with a guard, a norm clip or
        `track_grad_norm=True`. Otherwise, and before the first update, `grad_norm` is `None`.

        Args:
            by: With `track_variables=True`, `"variable"` or `"group"` gives a dictionary for each path or name. It has
                the last step's `grad_norm` and `update_norm`, the present `weight_norm`, the number of
                `non_finite_steps` on which a gradient held a NaN or an infinity, and the `first_non_finite_step`, from
                0, or `None`.
        """
        found = reports.stats(self._engine) if by is None else self._breakdown.by(by)
        health.check(self._engine)
        return found

    def summary(self, line_length: int | None = None, print_fn: Callable[[str], Any] | None = None) -> None:
        """Prints each group's variables, hyperparameters, and the memory of their state, and how the step runs."""
        shared = inspect.signature(Optimizer.__init__).parameters
        summary.print_summary(self._stepper, {k: p.default for k, p in shared.items()}, line_length, print_fn)

    # The weight average.

    def averaged(self) -> AbstractContextManager[None]:
        """A scope, to evaluate or save in, where the variables hold their averages. It restores them bit for bit.

        The average is that of `use_ema`; or else of `SWA`, or the point at which `ScheduleFreeAdamW` is best.
        """
        self._io.meet_variables()
        return averaging.at_averages(self._engine)

    def finalize_variable_values(self, var_list: Sequence[Variable]) -> None:
        """Overwrites the variables with their averages, if there are any. `fit` calls it when it ends."""
        if not averaging.is_shown_in_fit(self._engine):
            averaging.overwrite_with_averages(self._engine, var_list)
        health.check(self._engine)

    # `SwapEMAWeights` zips these two private lists, so the variables that have an average come first.

    @property
    def _trainable_variables(self) -> list[Variable]:
        store = self._engine.store
        return [entry.variable for entry in dict.fromkeys([*averaging.averaged(store), *store.listed()])]

    @property
    def _model_variables_moving_average(self) -> list[Variable]:
        if not averaging.averaged(self._engine.store):
            raise AttributeError("The optimizer keeps no weight average.")
        averages = averaging.averages(self._engine.store)
        if (
            len(averages) < len(self._engine.listed_variables())
            and keras_internals.swaps_averages_by_the_models_order()
        ):
            raise NotImplementedError("`SwapEMAWeights` needs Keras 3.15 or later if some variables have no average.")
        return averages

    # State.

    @property
    def variables(self) -> list[keras.Variable]:
        """The step count, the learning rate, the slots of each variable being trained, then our bookkeeping."""
        return [*self._variables, *self._engine.store.variables()]

    def state_dict(self) -> dict[str, Any]:
        """A copy of the state, as NumPy arrays and plain Python values."""
        return self._io.take()

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Restores `state_dict()`, or raises a `ValueError` that names the first mismatch and changes nothing."""
        self._io.load_dict(state)

    def reset(self) -> None:
        """Forgets all training: slots, counts, statistics and `iterations` start afresh. Hyperparameters stay."""
        self._io.reset()

    def set_weights(self, weights: Sequence[Any]) -> None:
        """Sets the state from the values of `variables`, of this class or of Keras's class of the same name."""
        weight_files.set_weights(self._engine, self._io, weights)

    def save_own_variables(self, store: Any) -> None:
        weight_files.save(self._engine, self._io, store)

    def load_own_variables(self, store: Any) -> None:
        weight_files.load(self._engine, self._io, store)

    def _trackable_children(self, save_type: str = "checkpoint", **kwargs: Any) -> dict[str, Any]:
        assert self._checkpointing
        return self._checkpointing.children(save_type)

    def _lookup_dependency(self, name: str, cached_dependencies: Any = None) -> Any:
        checkpointing = vars(self).get("_checkpointing")
        return checkpointing and checkpointing.restored_directly(name)

    def get_config(self) -> dict[str, Any]:
        return {"name": self.name, **configs.of_engine(self._engine)}

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Mapping[str, Any] | None = None) -> Self:
        arguments, exclusions, rate_scale = configs.read(config, custom_objects)
        optimizer = cls(**arguments)
        engine = parts_of(optimizer).engine
        engine.roster.exclusions = exclusions
        engine.rescale_schedule(rate_scale)
        return optimizer


def _keras_rate(rate: Any) -> Any:
    return (lambda: rate) if backend.is_variable(rate) else rate


def _checked_list(items: Any, kind: type, argument: str) -> list[Any]:
    items = [] if items is None else items
    if not isinstance(items, list | tuple | Groups) or not all(isinstance(item, kind) for item in items):
        raise TypeError(f"Argument `{argument}` must be a list of `{kind.__name__}`s. Received: {argument}={items!r}")
    return list(items)
