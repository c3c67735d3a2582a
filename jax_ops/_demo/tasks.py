"""Two small models that learn from the English text in Python's own `pydoc_data`."""

import dataclasses
from collections.abc import Callable
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops

Parameters = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Task:
    title: str
    families: tuple[str, ...]
    parameters: Parameters
    draw_batch: Callable[[np.random.Generator], Any]
    loss: Callable[[Parameters, Any, Any], jax.Array]
    """Of the parameters, a batch and the implementation."""
    learning_rate: float
    baseline: float
    """The loss of a model that ignores its input, which training must beat."""


def _text() -> np.ndarray:
    return np.frombuffer(" ".join(" ".join(topics.values()).split()).encode(), np.uint8)


def _excerpts(rng: np.random.Generator, text: np.ndarray, count: int, length: int) -> np.ndarray:
    return text[rng.integers(len(text) - length, size=(count, 1)) + np.arange(length)].astype(
        np.int32
    )


def _matrix(rng: np.random.Generator, *shape: int) -> jax.Array:
    return jnp.asarray(rng.standard_normal(shape) / np.sqrt(shape[-2]), jnp.float32)


def language_model() -> Task:
    """A two-layer transformer predicts the next byte from a window of earlier ones."""
    width, heads, tokens, window = 128, 2, 128, (32, 0)
    rng, text = np.random.default_rng(0), _text()
    parameters = {
        "embedding": _matrix(rng, 256, width) * 16,
        "layers": [
            {
                "qkv": _matrix(rng, width, 3 * width),
                "mix": _matrix(rng, width, width) / 2,
                "up": _matrix(rng, width, 2 * width),
                "down": _matrix(rng, 2 * width, width) / 2,
            }
            for _ in range(2)
        ],
        "head": _matrix(rng, width, 256) / 4,
    }

    def rotate(x: jax.Array) -> jax.Array:
        """Rotary positions."""
        first, second = jnp.split(x, 2, -1)
        angles = jnp.arange(tokens)[:, None, None] * 100 ** -jnp.linspace(0, 1, first.shape[-1])
        cos, sin = jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([first * cos - second * sin, first * sin + second * cos], -1)

    def loss(parameters: Parameters, batch: jax.Array, implementation: Any) -> jax.Array:
        x = parameters["embedding"][batch[:, :-1]]
        for layer in parameters["layers"]:
            qkv = jax.nn.standardize(x) @ layer["qkv"]
            q, k, v = jnp.unstack(qkv.reshape(*x.shape[:2], 3, heads, -1), axis=2)
            attended = jax_ops.sliding_window_attention(
                rotate(q), rotate(k), v, window=window, implementation=implementation
            )
            x += attended.reshape(x.shape) @ layer["mix"]
            x += jax.nn.gelu(jax.nn.standardize(x) @ layer["up"]) @ layer["down"]
        predictions = jax.nn.log_softmax(jax.nn.standardize(x) @ parameters["head"])
        targets = jax.nn.one_hot(batch[:, 1:], 256)
        return jax_ops.kl_div(
            predictions.reshape(-1, 256), targets.reshape(-1, 256), implementation=implementation
        )

    frequencies = np.unique(text, return_counts=True)[1] / len(text)
    return Task(
        "Language model: predict the next byte of English text",
        ("attention", "kl_div"),
        parameters,
        lambda rng: _excerpts(rng, text, 8, tokens + 1),
        loss,
        learning_rate=3e-3,
        baseline=float(-(frequencies * np.log(frequencies)).sum()),
    )


def direction_classifier() -> Task:
    """An ensemble of small networks tells text from the same text written backwards.

    An excerpt's byte pairs are embedded, folded into a 4x4x4 volume and pooled. Each member of the
    ensemble votes on the pooled cells, and the members see different numbers of them.
    """
    side, channels, pair_buckets = 4, 16, 4096
    cells_seen = np.array([8, 6, 4, 2])
    members, cells = len(cells_seen), (side // 2) ** 3
    size = 1024  # Of a batch. With fewer rows, batch_fc would leave its layers to XLA.
    rng, text = np.random.default_rng(1), _text()
    parameters = {
        "embedding": _matrix(rng, pair_buckets, channels) * 8,
        "hidden": (_matrix(rng, members, channels, 16), jnp.zeros((members, 16))),
        "vote": (_matrix(rng, members, 16, 1), jnp.zeros((members, 1))),
        "trust": jnp.zeros(members),
    }

    def draw_batch(rng: np.random.Generator) -> tuple[np.ndarray, np.ndarray]:
        excerpts, is_forward = _excerpts(rng, text, size, side**3 + 1), rng.random(size) < 0.5
        return np.where(is_forward[:, None], excerpts, excerpts[:, ::-1]), is_forward

    def loss(parameters: Parameters, batch: Any, implementation: Any) -> jax.Array:
        excerpts, is_forward = batch
        pairs = (excerpts[:, :-1] * 67 + excerpts[:, 1:]) % pair_buckets
        volume = parameters["embedding"][pairs].reshape(-1, side, side, side, channels)
        x = jax_ops.avg_pool3d(volume, 2, layout="NDHWC", implementation=implementation)
        x = jnp.broadcast_to(x.reshape(-1, channels), (members, len(excerpts) * cells, channels))
        x = jax_ops.batch_fc(
            x, *parameters["hidden"], activation="gelu", implementation=implementation
        )
        votes = jax_ops.batch_fc(x, *parameters["vote"], implementation=implementation)
        forward = jax_ops.ensemble_reduce(
            votes.reshape(members, -1, cells).swapaxes(0, 1).reshape(-1, members * cells),
            cells_seen,
            jnp.exp(parameters["trust"]),
            offsets=np.arange(members) * cells,
            normalize=True,
            implementation=implementation,
        )
        return -jnp.log(jnp.where(is_forward, forward, 1 - forward) + 1e-6).mean()

    return Task(
        "Ensemble: tell text from text written backwards",
        ("avg_pool3d", "batch_fc", "ensemble"),
        parameters,
        draw_batch,
        loss,
        learning_rate=3e-3,
        baseline=float(np.log(2)),
    )
