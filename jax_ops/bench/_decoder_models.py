"""Decoders of the Llama and Gemma kind: trained on packed documents, distilled, and sampled."""

import dataclasses
import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jax_ops
from jax_ops.bench._case import Function, normal
from jax_ops.bench._models import (
    Model,
    Weights,
    jax_attention,
    no_attention,
    no_loss,
    rotate,
    text_batch,
)
from jax_ops.bench._peers import import_tokamax, tokamax_from_keys
from jax_ops.bench._token_losses import plain_cross_entropy, plain_top_k

_PAGE = 64
_GEMMA_PERIOD = 6  # The last of so many layers has no window.


@dataclasses.dataclass(frozen=True)
class Decoder:
    layers: int
    width: int
    inner_width: int
    heads: int
    kv_heads: int
    head_dim: int
    classes: int
    dtype: str
    window: int | None = None
    """Makes it a Gemma, which also has GELU and more norms. The norms have no gains."""

    def make_weights(self) -> Weights:
        queries, keys = self.heads * self.head_dim, self.kv_heads * self.head_dim
        shapes = {name: (self.width, keys) for name in ("key", "value")}
        shapes |= {"query": (self.width, queries), "out": (queries, self.width)}
        shapes |= {"up": (self.width, 2 * self.inner_width), "down": (self.inner_width, self.width)}
        layers = [
            {
                name: normal(10 * i + j, shape, "float32", 0.02)
                for j, (name, shape) in enumerate(shapes.items())
            }
            for i in range(self.layers)
        ]
        return {"tokens": normal(9, (self.classes, self.width), "float32", 0.02), "layers": layers}

    def left_of(self, layer: int) -> int | None:
        return None if self.window is None or (layer + 1) % _GEMMA_PERIOD == 0 else self.window - 1

    def __call__(
        self, attend: Function, weights: Weights, tokens: jax.Array, positions: jax.Array
    ) -> tuple[jax.Array, jax.Array]:
        """The hidden states and the tied head. `attend` takes the layer's index and Q, K and V."""

        @jax.checkpoint
        def norm(x: jax.Array) -> jax.Array:
            squares = jnp.square(x.astype(jnp.float32)).mean(-1, keepdims=True)
            return (x * jax.lax.rsqrt(squares + 1e-6)).astype(self.dtype)

        @jax.checkpoint
        def gate(x: jax.Array) -> jax.Array:
            first, second = jnp.split(x, 2, -1)
            return (jax.nn.gelu(first) if self.window else jax.nn.silu(first)) * second

        further_norm: Function = norm if self.window else lambda x: x
        # Looked up before the cast, or the gradient would be scattered in 16 bits, which is slow.
        x = weights["tokens"][tokens].astype(self.dtype)
        weights = jax.tree.map(lambda x: x.astype(self.dtype), weights)
        for index, layer in enumerate(weights["layers"]):
            y, heads = norm(x), (*tokens.shape, -1, self.head_dim)
            q, k, v = ((y @ layer[name]).reshape(heads) for name in ("query", "key", "value"))
            attended = attend(index, *(rotate(further_norm(a), positions) for a in (q, k)), v)
            x += further_norm(attended.reshape(*tokens.shape, -1) @ layer["out"])
            x += further_norm(gate(norm(x) @ layer["up"]) @ layer["down"])
        return norm(x), weights["tokens"].T


def language_model(batch: int, tokens: int, listed: int = 0, **shape: Any) -> Model:
    """Learns packed documents, or with `listed` a stored teacher's lists on whole rows."""
    decoder = Decoder(**shape)

    def draw(step: int) -> dict[str, Any]:
        text = text_batch(step, batch, tokens + 1, decoder.classes)
        if listed:
            ids = (text[:, 1:, None] + np.arange(listed, dtype=np.int32)) % decoder.classes
            log_probs = np.float32(np.log(0.4 * 0.5 ** np.arange(listed)))
            starts, target = (
                np.zeros_like(text[:, 1:]),
                [np.tile(log_probs, (batch, tokens, 1)), ids],
            )
        else:  # Documents of 500 tokens on average.
            is_first = np.random.default_rng(step).random((batch, tokens)) < 1 / 500
            starts = np.maximum.accumulate(is_first * np.arange(tokens), 1).astype(np.int32)
            target = [text[:, 1:]]
        return {"tokens": text[:, :-1], "starts": starts, "target": target}

    def loss(attend: Function, score: Function, weights: Weights, _: Weights, data: Any) -> Any:
        def layer(index: int, *qkv: jax.Array) -> jax.Array:
            return attend(decoder.left_of(index), None if listed else data["starts"], *qkv)

        positions = jnp.arange(tokens) - data["starts"]
        return score(*decoder(layer, weights, data["tokens"], positions), *data["target"])

    def plain(rows: Function, hidden: jax.Array, head: jax.Array, *target: jax.Array) -> jax.Array:
        hidden, *flat = (jax.lax.collapse(x, 0, 2) for x in (hidden, *target))
        return rows(hidden @ head, *flat).mean()

    def ours(left: int | None, starts: jax.Array | None, *qkv: jax.Array) -> jax.Array:
        return jax_ops.sliding_window_attention(*qkv, window=(left, 0), segment_ids=starts)

    rows: Function = plain_top_k if listed else functools.partial(plain_cross_entropy, True, {})
    score = jax_ops.linear_top_k_distillation_loss if listed else jax_ops.linear_cross_entropy
    return Model(
        decoder.make_weights(),
        {},
        draw,
        functools.partial(loss, ours, score),
        {
            name: functools.partial(loss, attend, functools.partial(plain, rows))
            for name, attend in (("cuDNN", _cudnn), ("Tokamax", _tokamax))
        },
        rest=functools.partial(loss, no_attention, no_loss),
    )


def _cudnn(left: int | None, starts: jax.Array | None, *qkv: jax.Array) -> jax.Array:
    mask = None if starts is None else starts[:, None, :, None] == starts[:, None, None]
    return jax_attention(left, *qkv, mask=mask)


def _tokamax(left: int | None, starts: jax.Array | None, *qkv: jax.Array) -> jax.Array:
    if left is not None:
        starts = jnp.maximum(
            0 if starts is None else starts, jnp.arange(qkv[0].shape[1])[None] - left
        )
    return tokamax_from_keys(starts, *qkv)


def generation(batch: int, tokens: int, new_tokens: int, **shape: Any) -> Model:
    """Reads prompts of up to `tokens`, and continues them. Its "loss" is the mean largest logit."""
    decoder = Decoder(**shape)
    capacity, rows = -(-(tokens + new_tokens) // _PAGE) * _PAGE, np.arange(batch)

    def draw(step: int) -> tuple[np.ndarray, np.ndarray]:
        lengths = np.random.default_rng(step).integers(tokens // 16 + 1, tokens + 1, batch)
        return text_batch(step, batch, tokens, decoder.classes), lengths.astype(np.int32)

    def run(prefill: Function, decode: Function, _: Weights, weights: Weights, data: Any) -> Any:
        (prompts, lengths), cache = data, []

        def read(_: int, q: jax.Array, *new: jax.Array) -> jax.Array:
            cache.append(
                [jnp.pad(x, [(0, 0), (0, capacity - tokens), (0, 0), (0, 0)]) for x in new]
            )
            return prefill(
                q, *new, is_causal=True, query_seq_lengths=lengths, key_value_seq_lengths=lengths
            )

        hidden, head = decoder(read, weights, prompts, jnp.arange(tokens))

        def advance(state: tuple[list, jax.Array], position: jax.Array) -> tuple[Any, jax.Array]:
            cache, logits = list(state[0]), state[1] @ head

            def attend(index: int, q: jax.Array, *new: jax.Array) -> jax.Array:
                pairs = zip(cache[index], new, strict=True)
                cache[index] = [x.at[rows, position].set(y[:, 0]) for x, y in pairs]
                return decode(q, *cache[index], key_value_seq_lengths=position + 1)

            hidden = decoder(attend, weights, logits.argmax(-1)[:, None], position[:, None])[0]
            return (cache, hidden[:, 0]), logits.max(-1).mean(dtype=jnp.float32)

        positions = lengths + jnp.arange(new_tokens)[:, None]
        return jax.lax.scan(advance, (cache, hidden[rows, lengths - 1]), positions)[1].mean()

    def paged(q: jax.Array, *cache: jax.Array, key_value_seq_lengths: jax.Array) -> jax.Array:
        keys, values = (x.reshape(-1, _PAGE, *x.shape[2:]) for x in cache)
        table = np.arange(len(keys)).reshape(batch, -1)
        return jax_ops.paged_attention(q, keys, values, table, key_value_seq_lengths)

    def tokamax(*qkv: jax.Array, **options: Any) -> jax.Array:
        kernel = "triton" if qkv[0].shape[1] == 1 else "mosaic"  # Its faster one for each.
        return import_tokamax().dot_product_attention(*qkv, implementation=kernel, **options)

    cudnn = functools.partial(jax_attention, None, is_causal=False)
    peers: dict[str, Function] = {"cuDNN": cudnn, "Tokamax": tokamax}
    return Model(
        {},
        jax.tree.map(lambda x: x.astype(decoder.dtype), decoder.make_weights()),
        draw,
        functools.partial(run, jax_ops.dot_product_attention, paged),
        {name: functools.partial(run, attend, attend) for name, attend in peers.items()},
        rest=functools.partial(run, no_attention, no_attention),
        steps=10,
    )
