"""Fine-tunes SmolLM2 on packed conversations, and samples from it before and after.

The conversations ask what functions of Python's standard library do. Their docstrings answer.
"""

import argparse
import functools
import importlib
import inspect
import json
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from huggingface_hub import hf_hub_download
from matplotlib.figure import Figure
from safetensors.flax import load_file
from tokenizers import Tokenizer
from tqdm import trange

import jax_ops

PAGE = 16
MODULES = ["math", "itertools", "operator", "statistics", "string", "textwrap", "heapq", "shutil"]
Weights = dict[str, Any]
Cache = list[jax.Array]


class Config(NamedTuple):
    """These have the names of the published checkpoint's, as the weights do."""

    hidden_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rms_norm_eps: float
    rope_theta: float
    eos_token_id: int

    @property
    def head_size(self) -> int:
        return self.hidden_size // self.num_attention_heads


def load_pretrained(model: str) -> tuple[Config, Weights, Any]:
    """Also the tokenizer. `model` is a folder, or a name on Hugging Face."""

    def find(name: str) -> str:
        return str(Path(model, name)) if Path(model).is_dir() else hf_hub_download(model, name)

    settings = json.loads(Path(find("config.json")).read_text())
    config = Config(*(settings[name] for name in Config._fields))
    stored = {
        name.removeprefix("model.").removesuffix(".weight"): np.float32(x)
        for name, x in load_file(find("model.safetensors")).items()
    }
    names = [name.removeprefix("layers.0.") for name in stored if name.startswith("layers.0.")]
    layers = {
        name: np.stack([stored[f"layers.{i}.{name}"] for i in range(config.num_hidden_layers)])
        for name in names
    }
    weights = {"embedding": stored["embed_tokens"], "layers": layers, "norm": stored["norm"]}
    return config, jax.device_put(weights), Tokenizer.from_file(find("tokenizer.json")).compile()


def forward(
    config: Config,
    weights: Weights,
    tokens: jax.Array,
    positions: jax.Array,
    attend: Callable[..., tuple[jax.Array, Cache]],
    cache: Cache,
) -> tuple[jax.Array, jax.Array, Cache]:
    """The hidden states and the head, whose product is the logits, and the cache after them.

    `attend(layer, cache, query, key, value)` returns the attention and the cache.
    """
    dtype = "float32" if jax.default_backend() == "cpu" else "bfloat16"
    rates = config.rope_theta ** -np.linspace(0, 1, config.head_size // 2, endpoint=False)
    angles = positions[..., None, None] * rates

    def rotate(x: jax.Array) -> jax.Array:
        (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
        return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(dtype)

    def norm(x: jax.Array, gain: jax.Array) -> jax.Array:
        squares = jnp.square(x).mean(-1, keepdims=True)
        return (x * jax.lax.rsqrt(squares + config.rms_norm_eps) * gain).astype(dtype)

    def block(state: tuple[jax.Array, Cache], inputs: tuple[jax.Array, Weights]) -> tuple:
        (x, cache), (index, layer) = state, inputs  # The residual stream stays in float32.

        def linear(name: str, x: jax.Array) -> jax.Array:
            return jnp.einsum("bti,oi->bto", x, layer[f"{name}_proj"].astype(dtype))

        y, heads = norm(x, layer["input_layernorm"]), (*tokens.shape, -1, config.head_size)
        q, k, v = (linear(f"self_attn.{name}", y).reshape(heads) for name in "qkv")
        attended, cache = attend(index, cache, rotate(q), rotate(k), v)
        x += linear("self_attn.o", attended.reshape(x.shape))
        y = norm(x, layer["post_attention_layernorm"])
        x += linear("mlp.down", jax.nn.silu(linear("mlp.gate", y)) * linear("mlp.up", y))
        return (x, cache), None

    layers = jnp.arange(config.num_hidden_layers), weights["layers"]
    state = weights["embedding"][tokens], [pool.astype(dtype) for pool in cache]
    x, cache = jax.lax.scan(block, state, layers)[0]
    return norm(x, weights["norm"]), weights["embedding"].astype(dtype).T, cache


def loss_of(config: Config, weights: Weights, batch: jax.Array) -> jax.Array:
    """`batch` is as `pack` makes it."""
    tokens, positions, labels, conversations = batch.swapaxes(0, 1)

    def attend(_: jax.Array, cache: Cache, *qkv: jax.Array) -> tuple[jax.Array, Cache]:
        return jax_ops.dot_product_attention(*qkv, is_causal=True, segment_ids=conversations), cache

    hidden, head, _ = forward(config, weights, tokens, positions, attend, [])
    return jax_ops.linear_cross_entropy(hidden, head, labels)


@functools.partial(jax.jit, static_argnums=(0, 4))
def generate(
    config: Config, weights: Weights, prompts: jax.Array, lengths: jax.Array, steps: int
) -> jax.Array:
    """The likeliest next `steps` tokens of each prompt. The prompts are padded on the left."""
    rows, columns = len(prompts), -(-(prompts.shape[1] + steps) // PAGE)
    # One pool serves every layer, and each has a table of its own.
    tables = jnp.arange(config.num_hidden_layers * rows * columns).reshape(-1, rows, columns)
    pool = jnp.empty((tables.size, PAGE, config.num_key_value_heads, config.head_size))

    def next_token(cache: Cache, tokens: jax.Array, lengths: jax.Array) -> tuple[Cache, jax.Array]:
        positions = lengths[:, None] + jnp.arange(-tokens.shape[1], 0)

        def attend(layer: jax.Array, cache: Cache, q: jax.Array, *new: jax.Array) -> tuple:
            pages = jnp.take_along_axis(tables[layer], positions // PAGE, 1)
            slots = jnp.where(positions < 0, tables.size, pages), positions % PAGE
            cache = [x.at[slots].set(y, mode="drop") for x, y in zip(cache, new, strict=True)]
            return jax_ops.paged_attention(q, *cache, tables[layer], lengths), cache

        hidden, head, cache = forward(config, weights, tokens, positions, attend, cache)
        return cache, jnp.dot(hidden[:, -1], head, preferred_element_type="float32").argmax(-1)

    def advance(state: tuple[Cache, jax.Array], lengths: jax.Array) -> tuple:
        cache, token = state
        return next_token(cache, token[:, None], lengths), token

    first = next_token([pool, pool], prompts, lengths)
    return jax.lax.scan(advance, first, lengths + jnp.arange(1, steps + 1)[:, None])[1].T


def make_conversations() -> list[tuple[str, str]]:
    """Prompts in the model's chat format, and their answers."""
    return [
        (
            f"<|im_start|>user\nWhat does {module}.{name} do?<|im_end|>\n<|im_start|>assistant\n",
            f"{function.__doc__.strip().splitlines()[0]}<|im_end|>",
        )
        for module in MODULES
        for name, function in inspect.getmembers(importlib.import_module(module), inspect.isroutine)
        if function.__doc__ and not name.startswith("_")
    ]


def pack(conversations: Sequence[Sequence[list[int]]], rng: np.random.Generator, size: int) -> Any:
    """One row's tokens, positions, labels and conversations. Only answers have labels."""
    row, used = np.full((4, size), -1), 0
    for index in rng.permutation(len(conversations)):
        prompt, answer = conversations[index]
        labels = [-1] * (len(prompt) - 1) + answer
        if used + len(labels) <= size:
            tokens, positions = (prompt + answer)[:-1], range(len(labels))
            row[:, used : used + len(labels)] = tokens, positions, labels, [index] * len(labels)
            used += len(labels)
    return row


def main(argv: Sequence[str] | None = None) -> tuple[list[float], list[str], list[str]]:
    """Returns the loss of each step, and the samples before and after."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="or a folder"
    )
    parser.add_argument("--conversations", type=int, help="how many to learn; the default is all")
    parser.add_argument("--steps", type=int, default=60)
    parser.add_argument("--batch", type=int, default=4)
    parser.add_argument("--tokens", type=int, default=1024)
    parser.add_argument("--sample-tokens", type=int, default=40)
    parser.add_argument("--learning-rate", type=float, default=2e-4)
    parser.add_argument("--plot", type=Path, default=Path("finetune_smollm2.png"))
    arguments = parser.parse_args(argv)

    config, weights, tokenizer = load_pretrained(arguments.model)
    texts = make_conversations()[: arguments.conversations]
    conversations = [[list(tokenizer.encode(x).ids) for x in pair] for pair in texts]
    prompts = [prompt for prompt, _ in conversations[:: -(-len(conversations) // 3)]]
    lengths = np.array(list(map(len, prompts)))
    padded = np.stack([np.pad(x, (lengths.max() - len(x), 0)) for x in prompts])

    def sample(title: str, weights: Weights) -> list[str]:
        rows = generate(config, weights, padded, lengths, arguments.sample_tokens).tolist()
        ends = [[*row, config.eos_token_id].index(config.eos_token_id) for row in rows]
        answers = [tokenizer.decode(row[:end]) for row, end in zip(rows, ends, strict=True)]
        for prompt, answer in zip(prompts, answers, strict=True):
            print(f"{title}: {tokenizer.decode(prompt).splitlines()[1]} {answer!r}")
        return answers

    optimizer = optax.adam(arguments.learning_rate)

    @functools.partial(jax.jit, donate_argnums=(0, 1))
    def step(weights: Weights, moments: Any, batch: jax.Array) -> tuple[Weights, Any, jax.Array]:
        loss, gradients = jax.value_and_grad(loss_of, 1)(config, weights, batch)
        updates, moments = optimizer.update(gradients, moments)
        return optax.apply_updates(weights, updates), moments, loss

    before = sample("Before", weights)
    moments, rng, losses = optimizer.init(weights), np.random.default_rng(0), []
    for _ in (progress := trange(arguments.steps)):
        rows = [pack(conversations, rng, arguments.tokens) for _ in range(arguments.batch)]
        weights, moments, loss = step(weights, moments, np.stack(rows))
        losses.append(float(loss))
        progress.set_postfix(loss=losses[-1])

    figure = Figure(layout="constrained")
    figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Cross-entropy"}).semilogy(losses)
    figure.savefig(arguments.plot)
    return losses, before, sample("After", weights)


if __name__ == "__main__":
    main()
