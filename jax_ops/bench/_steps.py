"""Trains a model with each implementation, compares the loss curves, and times a whole step."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.bench import _measure, _timing
from jax_ops.bench._case import Function
from jax_ops.bench._models import MODELS, Model
from jax_ops.bench._workloads import Workload

STEPS = 200
_TOLERANCE = 0.03  # At every step, relative to the first peer's loss.


def measure(workload: Workload) -> _measure.Row:
    row = _measure.Row(workload.name, "step", None, workload.targets[0])
    parameters = dict(workload.parameters)
    with _measure.noting_failure(row, _measure.OURS):
        model = MODELS[parameters.pop("model")](**parameters)
        for name, loss in {**model.peers, _measure.OURS: model.ours}.items():
            with _measure.noting_failure(row, name):
                _fill(row, name, model, loss)
    return row


def compile_step(model: Model, loss: Function) -> tuple[jax.stages.Compiled, Any]:
    """One step of Adam, which updates its state in place, and the first such state."""
    import optax

    optimizer = optax.adam(model.learning_rate)

    def step(state: Any, frozen: Any, batch: Any) -> tuple[Any, jax.Array]:
        weights, moments = state
        value, gradients = jax.value_and_grad(loss)(weights, frozen, batch)
        updates, moments = optimizer.update(gradients, moments)
        return (optax.apply_updates(weights, updates), moments), value

    state = jax.tree.map(jnp.copy, model.weights), optimizer.init(model.weights)
    return jax.jit(step, donate_argnums=0).lower(
        state, model.frozen, model.batch(0)
    ).compile(), state


class _Trainer:
    """Keeps the state between steps, and is shaped like a jitted function for JAX's profiler."""

    def __init__(self, model: Model, loss: Function) -> None:
        self.step, self._state = compile_step(model, loss)
        self._frozen = model.frozen

    def __call__(self, batch: Any) -> jax.Array:
        self._state, value = self.step(self._state, self._frozen, batch)
        return value

    trace = lower = __call__


def _fill(row: _measure.Row, name: str, model: Model, loss: Function) -> None:
    train = _Trainer(model, loss)
    losses = [float(train(model.batch(step))) for step in range(STEPS)]
    source, expected = next(iter(row.losses.items()), (name, losses))
    row.losses[name] = losses
    gap = np.abs(np.divide(losses, expected) - 1).max()
    if not gap <= _TOLERANCE:
        raise ArithmeticError(f"its loss curve differs from {source}'s by up to {gap:.1%}")
    row.times[name] = _timing.microseconds(train, jax.device_put(model.batch(0)))
    sizes: Any = train.step.memory_analysis()
    row.peak_bytes[name] = (
        sizes.argument_size_in_bytes
        + sizes.output_size_in_bytes
        - sizes.alias_size_in_bytes
        + sizes.temp_size_in_bytes
    )
