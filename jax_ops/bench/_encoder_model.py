"""BERT from Flax's modules, which learns masked tokens in padded rows, with dropout."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._case import Function, normal
from jax_ops.bench._models import Model, Weights, no_attention, no_loss, text_batch
from jax_ops.bench._peers import cudnn_directly
from jax_ops.bench._token_losses import plain_cross_entropy

_DROPOUT = 0.1


def encoder(
    batch: int, tokens: int, layers: int, width: int, heads: int, classes: int, dtype: str
) -> Model:
    from flax import linen

    class Layers(linen.Module):
        attention_fn: Function

        @linen.compact
        def __call__(self, x: jax.Array, is_real: jax.Array) -> jax.Array:
            mask = linen.make_attention_mask(is_real, is_real, dtype=bool)
            drop = linen.Dropout(_DROPOUT, deterministic=False)
            for _ in range(layers):
                attention = linen.MultiHeadDotProductAttention(
                    heads,
                    dtype,
                    broadcast_dropout=False,
                    dropout_rate=_DROPOUT,
                    deterministic=False,
                    attention_fn=self.attention_fn,
                )
                x = linen.LayerNorm(dtype=dtype)(x + drop(attention(x, mask=mask)))
                inner = linen.gelu(linen.Dense(4 * width, dtype=dtype)(x))
                x = linen.LayerNorm(dtype=dtype)(x + drop(linen.Dense(width, dtype=dtype)(inner)))
            return x

    def draw(step: int) -> dict[str, Any]:
        rng, text = np.random.default_rng(step), text_batch(step, batch, tokens, classes)
        lengths = rng.integers(tokens // 8, tokens + 1, (batch, 1), np.int32)
        places = rng.integers(lengths, size=(batch, tokens // 12), dtype=np.int32)
        labels = np.take_along_axis(text, places, 1)
        np.put_along_axis(text, places, classes - 1, 1)
        return {"text": text, "lengths": lengths, "places": places, "labels": labels, "step": step}

    def loss(
        attention: Function, score: Function, seed: int, weights: Weights, _: Weights, data: Any
    ) -> Any:
        # Were they broadcast, their gradient's sum would make XLA transpose every layer's batch.
        positions = weights["positions"][np.tile(np.arange(tokens), (batch, 1))]
        x = (weights["tokens"][data["text"]] + positions).astype(dtype)
        key = jax.random.fold_in(jax.random.key(seed), data["step"])
        y: Any = Layers(attention(data["lengths"][:, 0])).apply(
            weights["layers"], x, jnp.arange(tokens) < data["lengths"], rngs={"dropout": key}
        )
        chosen = jnp.take_along_axis(y, data["places"][..., None], 1).reshape(-1, width)
        return score(chosen, weights["tokens"].astype(dtype).T, data["labels"].ravel())

    def cudnn(lengths: jax.Array) -> Function:
        if jax.default_backend() != "gpu":
            return linen.dot_product_attention
        return lambda *qkv: cudnn_directly(
            *qkv, rate=_DROPOUT, query_seq_lengths=lengths, key_value_seq_lengths=lengths
        )

    def plain(hidden: jax.Array, head: jax.Array, labels: jax.Array) -> jax.Array:
        return plain_cross_entropy(True, {}, hidden @ head, labels).mean()

    example = jnp.zeros((1, 1, width), dtype), jnp.ones((1, 1), bool)
    weights = {
        "tokens": normal(0, (classes, width), "float32", 0.02),
        "positions": normal(1, (tokens, width), "float32", 0.02),
        # Under `jit`, each layer's initialisers would be compiled again.
        "layers": Layers(no_attention).init(jax.random.key(0), *example),
    }
    return Model(
        weights,
        {},
        draw,
        functools.partial(
            loss, lambda _: jax_ops.flax.dot_product_attention, jax_ops.linear_cross_entropy, 0
        ),
        # The second shows how far dropout alone moves the losses.
        {f"cuDNN, seed {seed}": functools.partial(loss, cudnn, plain, seed) for seed in (0, 1)},
        rest=functools.partial(loss, lambda _: no_attention, no_loss, 0),
        has_dropout=True,
    )
