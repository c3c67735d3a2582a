"""Trains a model with each implementation, compares the loss curves, and times a whole step."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jax_ops.bench import _decoder_models, _encoder_model, _measure, _models, _timing
from jax_ops.bench._case import Function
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


def measure(workload: Workload, most_steps: int | None = None) -> _measure.Row:
    row = _measure.Row(workload.name, "step", None, workload.targets[0])
    parameters = dict(workload.parameters)
    with _measure.noting_failure(row, _measure.OURS):
        model = MODELS[parameters.pop("model")](**parameters)
        for name, loss in {**model.peers, _measure.OURS: model.ours}.items():
            with _measure.noting_failure(row, name):
                _fill(row, name, model, loss, most_steps or model.steps)
        if model.rest and _measure.OURS in row.times:
            row.share = 1 - _time(_Trainer(model, model.rest), model) / row.times[_measure.OURS]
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
    lowered = jax.jit(step, donate_argnums=0).lower(state, model.frozen, model.batch(0))
    # XLA aborts where a CUDA graph would hold cuDNN's dropout, so neither side gets graphs there.
    return lowered.compile(
        {"xla_gpu_enable_command_buffer": ""} if model.has_dropout else None
    ), state


class _Trainer:
    """Keeps the state between steps."""

    def __init__(self, model: Model, loss: Function) -> None:
        self.step, self._state = compile_step(model, loss)
        self._frozen = model.frozen

    def __call__(self, batch: Any) -> jax.Array:
        self._state, value = self.step(self._state, self._frozen, batch)
        return value


def _time(train: _Trainer, model: Model) -> float:
    return _timing.wall_microseconds(train, jax.device_put(model.batch(0)))


def _fill(row: _measure.Row, name: str, model: Model, loss: Function, steps: int) -> None:
    train = _Trainer(model, loss)
    row.losses[name] = [float(train(model.batch(step))) for step in range(steps)]
    source, expected = next(iter(row.losses.items()))
    gaps = [np.abs(np.divide(x, expected) - 1).max() for x in row.losses.values()]
    allowed = _TOLERANCE
    if model.has_dropout and len(gaps) > 2:  # Both seeds came before this.
        allowed = 2 * gaps[1]  # The largest gap is itself random.
    elif model.has_dropout and name in model.peers:
        allowed = np.inf  # The second seed is what measures the spread.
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
