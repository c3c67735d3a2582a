"""What a whole step needs, and three small ones: with our operators, and with JAX's best."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from pydoc_data.topics import topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._case import Function, normal

Weights = dict[str, Any]
_HEAD_SIZE = 64


@dataclasses.dataclass(frozen=True)
class Model:
    weights: Weights
    """What is trained, in float32."""
    frozen: Weights
    batch: Callable[[int], Any]
    """The data of a step."""
    ours: Function
    """The loss, of the weights, the frozen weights and a batch."""
    peers: Mapping[str, Function]
    learning_rate: float = 1e-4
    rest: Function | None = None
    """The loss with next to nothing in our operators' place."""
    steps: int = 200
    has_dropout: bool = False
    """The second peer is then the first with another seed."""


def jax_attention(
    left: int | None, *qkv: jax.Array, is_causal: bool = True, **options: Any
) -> jax.Array:
    return jax.nn.dot_product_attention(
        *qkv,
        is_causal=is_causal,
        local_window_size=None if left is None else (left, 0),
        implementation="cudnn" if jax.default_backend() == "gpu" else "xla",
        **options,
    )


def no_attention(*arguments: Any, **_: Any) -> jax.Array:
    """Of the last three. It reads keys and values too, so that XLA still makes them."""
    q, k, v = arguments[-3:]
    return q + jnp.repeat((k + v)[:, : q.shape[1]], q.shape[2] // k.shape[2], 2)


def no_loss(hidden: jax.Array, head: jax.Array, *_: jax.Array) -> jax.Array:
    return (hidden @ head[:, 0]).mean()


def rotate(x: jax.Array, positions: jax.Array) -> jax.Array:
    """Rotary positions, for `[..., T, N, H]`."""
    angles = positions[..., None, None] * jnp.logspace(0, -5, x.shape[-1] // 2)
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


@functools.cache
def _english() -> np.ndarray:
    return np.frombuffer("\n".join(topics.values()).encode(), np.uint8).astype(np.int32)


def text_batch(step: int, batch: int, tokens: int, classes: int) -> np.ndarray:
    starts = np.random.default_rng(step).integers(len(_english()) - tokens, size=(batch, 1))
    return _english()[starts + np.arange(tokens)] % classes


def _gpt2(attend: Function, dtype: str, weights: Weights, tokens: jax.Array) -> list[jax.Array]:
    """The hidden states and the head. `attend` takes packed QKV."""

    @jax.checkpoint
    def norm(x: jax.Array) -> jax.Array:
        return jax.nn.standardize(x.astype(jnp.float32)).astype(dtype)

    # Looked up before the cast, or the gradient would be scattered in 16 bits, which is slow.
    x = (weights["tokens"][tokens] + weights["positions"]).astype(dtype)
    weights = jax.tree.map(lambda x: x.astype(dtype), weights)
    for layer in weights["layers"]:
        qkv = (norm(x) @ layer["qkv"]).reshape(*tokens.shape, 3, -1, _HEAD_SIZE)
        x += attend(qkv).reshape(x.shape) @ layer["out"]
        x += jax.checkpoint(jax.nn.gelu)(norm(x) @ layer["up"]) @ layer["down"]
    return [norm(x), weights["tokens"].T]


def distillation(
    batch: int, tokens: int, width: int, classes: int, layers: list[int], window: int, dtype: str
) -> Model:
    """A sliding-window student learns from a random causal teacher, on English bytes."""
    import optax

    def make(depth: int, seed: int) -> Weights:
        sizes = {"qkv": (1, 3), "out": (1, 1), "up": (1, 4), "down": (4, 1)}
        seeds = iter(range(seed, seed + 1000))

        def matrix(*shape: int) -> jax.Array:
            return normal(next(seeds), shape, "float32", 0.02)

        blocks = [
            {k: matrix(a * width, b * width) for k, (a, b) in sizes.items()} for _ in range(depth)
        ]
        return {
            "tokens": matrix(classes, width),
            "positions": matrix(tokens, width),
            "layers": blocks,
        }

    def ours(student: Weights, teacher: Weights, text: jax.Array) -> jax.Array:
        def run(weights: Weights, left: int | None) -> list[jax.Array]:
            attend = functools.partial(jax_ops.packed_sliding_window_attention, window=(left, 0))
            return _gpt2(attend, dtype, weights, text)

        return jax_ops.linear_distillation_loss(*run(student, window - 1), *run(teacher, None))

    # A vocabulary padded to a multiple of 64 makes the heads' products much faster.
    padding = -classes % 64

    def plain(student: Weights, teacher: Weights, text: jax.Array) -> jax.Array:
        def run(weights: Weights, left: int | None) -> jax.Array:
            hidden, head = _gpt2(
                lambda x: jax_attention(left, *jnp.unstack(x, axis=2)), dtype, weights, text
            )
            logits = hidden @ jnp.pad(head, ((0, 0), (0, padding)))
            exists = jnp.arange(classes + padding) < classes
            return jax.nn.log_softmax(jnp.where(exists, logits.astype(jnp.float32), -1e30))

        return optax.losses.kl_divergence_with_log_targets(
            run(student, window - 1), run(teacher, None)
        ).mean()

    draw = functools.partial(text_batch, batch=batch, tokens=tokens, classes=classes)
    teacher = jax.tree.map(lambda x: x.astype(dtype), make(layers[1], 1000))
    return Model(make(layers[0], 0), teacher, draw, ours, {"cuDNN and optax": plain})


def attention_block(
    batch: int, tokens: int, width: int, heads: int, kv_heads: int, window: int, dtype: str
) -> Model:
    """Projections, rotary positions and attention, trained to copy the input.

    It has no sinks, since cuDNN through JAX cannot differentiate them.
    """
    counts = {"query": heads, "key": kv_heads, "value": kv_heads, "out": heads}
    weights = {
        name: normal(seed, (width, count, _HEAD_SIZE), "float32", width**-0.5)
        for seed, (name, count) in enumerate(counts.items())
    }

    def loss(attend: Function, weights: Weights, _: Weights, x: jax.Array) -> jax.Array:
        q, k, v, out = (weights[name].astype(dtype) for name in counts)
        q, k, v = (jnp.einsum("btd,dnh->btnh", x, w) for w in (q, k, v))
        q, k = (rotate(a, jnp.arange(tokens)) for a in (q, k))
        y = jnp.einsum("btnh,dnh->btd", attend(q, k, v), out)
        return jnp.square(y.astype(jnp.float32) - x).mean()

    ours = functools.partial(jax_ops.sliding_window_attention, window=(window - 1, 0))
    return Model(
        weights,
        {},
        lambda step: normal(100 + step, (batch, tokens, width), dtype),
        functools.partial(loss, ours),
        {"cuDNN": functools.partial(loss, functools.partial(jax_attention, window - 1))},
    )


def local_correlation(volume: list[int], window: int, dtype: str) -> Model:
    """A noisy volume is moved towards a fixed one by local normalised cross-correlation."""
    fixed, noise = (normal(seed, tuple(volume), dtype) for seed in (0, 1))

    def loss(pool: Function, weights: Weights, frozen: Weights, _: None) -> jax.Array:
        a, b = weights["moving"], frozen["fixed"]
        mean_a, mean_b, aa, bb, ab = map(pool, (a, b, a * a, b * b, a * b))
        variances = (aa - mean_a**2) * (bb - mean_b**2)
        return 1 - ((ab - mean_a * mean_b) ** 2 / (variances + 1e-5)).mean()

    def one_window(x: jax.Array) -> jax.Array:
        return (
            jax.lax.reduce_window(x, 0.0, jax.lax.add, (window,) * 3, (1,) * 3, "VALID") / window**3
        )

    ours = functools.partial(jax_ops.avg_pool3d, kernel_size=window, stride=1)
    pools: dict[str, Function] = {
        "XLA": one_window,
        "XLA by axis": functools.partial(ours, implementation="xla"),
    }
    peers = {name: functools.partial(loss, pool) for name, pool in pools.items()}
    return Model(
        {"moving": fixed + noise},
        {"fixed": fixed},
        lambda _: None,
        functools.partial(loss, ours),
        peers,
        1e-3,
    )
