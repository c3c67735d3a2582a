"""Trains a model with each implementation, compares the loss curves, and times a whole step."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.bench import _decoder_models, _encoder_model, _measure, _models, _timing
from jax_ops.bench._case import Function
from jax_ops.bench._compile import Program, compile_all
from jax_ops.bench._models import Model
from jax_ops.bench._workloads import Workload

MODELS: dict[str, Callable[..., Model]] = {
    model.__name__: model
    for model in (
        _models.distillation,
        _models.attention_block,
        _models.local_correlation,
        _decoder_models.language_model,
        _decoder_models.generation,
        _encoder_model.encoder,
    )
}
_TOLERANCE = 0.03  # At every step, relative to the first peer's loss.
_REST = "without our operators"


def measure(workload: Workload, most_steps: int | None = None) -> _measure.Row:
    row = _measure.Row(workload.name, "step", None, workload.targets[0])
    parameters = dict(workload.parameters)
    with _measure.noting_failure(row, _measure.OURS):
        model = MODELS[parameters.pop("model")](**parameters)
        programs = _compile_steps(model)
        for name in (*model.peers, _measure.OURS):
            with _measure.noting_failure(row, name):
                _fill(row, name, model, programs[name], most_steps or model.steps)
        if model.rest and _measure.OURS in row.times:
            rest = _time(_Trainer(model, programs[_REST]), model)
            row.share = 1 - rest / row.times[_measure.OURS]
    return row


def _optimizer(model: Model) -> Any:
    import optax

    return optax.adam(model.learning_rate)


def _first_state(model: Model) -> Any:
    return jax.tree.map(jnp.copy, model.weights), _optimizer(model).init(model.weights)


def _lower_step(model: Model, loss: Function) -> jax.stages.Lowered:
    """One step of Adam, which updates its state in place."""
    import optax

    def step(state: Any, frozen: Any, batch: Any) -> tuple[Any, jax.Array]:
        weights, moments = state
        value, gradients = jax.value_and_grad(loss)(weights, frozen, batch)
        updates, moments = _optimizer(model).update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    state = jax.eval_shape(lambda: _first_state(model))
    return jax.jit(step, donate_argnums=0).lower(state, model.frozen, model.batch(0))


def _compile_steps(model: Model) -> dict[str, Program]:
    losses = {**model.peers, _measure.OURS: model.ours} | (
        {_REST: model.rest} if model.rest else {}
    )
    first, *others = (
        (name, functools.partial(_lower_step, model, x)) for name, x in losses.items()
    )
    # XLA aborts where a CUDA graph would hold cuDNN's dropout, so neither side gets graphs there.
    options = {"xla_gpu_enable_command_buffer": ""} if model.has_dropout else None
    # XLA remembers the first's matrix kernels, so of the others only ours has any left to time.
    return compile_all(dict([first]), options=options) | compile_all(dict(others), options=options)


class _Trainer:
    """Keeps the state between steps."""

    def __init__(self, model: Model, program: Program) -> None:
        self.step, self._state, self._frozen = program.result(), _first_state(model), model.frozen

    def __call__(self, batch: Any) -> jax.Array:
        self._state, value = self.step(self._state, self._frozen, batch)
        return value


def _time(train: _Trainer, model: Model) -> float:
    return _timing.wall_microseconds(train, jax.device_put(model.batch(0)))


def _fill(row: _measure.Row, name: str, model: Model, program: Program, steps: int) -> None:
    train = _Trainer(model, program)
    row.losses[name] = [float(train(model.batch(step))) for step in range(steps)]
    source, expected = next(iter(row.losses.items()))
    gaps = [np.abs(np.divide(x, expected) - 1).max() for x in row.losses.values()]
    allowed = _TOLERANCE
    if name in model.peers:
        allowed = np.inf  # Leaving out a fast one whose curve drifts would flatter ours.
    elif model.has_dropout and len(gaps) > 2:  # Both seeds came before this.
        allowed = 2 * gaps[1]  # The largest gap is itself random.
    if not gaps[-1] <= allowed:
        raise ArithmeticError(f"its loss curve differs from {source}'s by up to {gaps[-1]:.1%}")
    row.times[name] = _time(train, model)
    sizes: Any = train.step.memory_analysis()
    row.peak_bytes[name] = (
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        - sizes.alias_size_in_bytes
        + sizes.temp_size_in_bytes
    )
