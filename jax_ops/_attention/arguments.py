"""Attention's operands, with query heads grouped: `[..., T, K, G, H]` beside `[..., S, K, H]`."""

import math
from collections.abc import Mapping, Set
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._attention import key_heads
from jax_ops._attention import segment_ids as ids
from jax_ops._core import checks
from jax_ops._core import precision as precisions
from jax_ops._core.buffers import Buffer, stand_in
from jax_ops._core.implementation import Implementation, resolve
from jax_ops._core.sharding import broadcast_over_batch, gather_along
from jax_ops._core.split import AxisName, Split
from jax_ops._core.symbolic import is_static

UNBOUNDED = 2**40
"""A side of the window that no int32 offset can bring into play."""

Window = tuple[int | None, int | None]
SegmentIds = ArrayLike | tuple[ArrayLike, ArrayLike]
Result = jax.Array | tuple[jax.Array, jax.Array]


class Options(NamedTuple):
    left: int
    right: int
    scale: float
    soft_cap: float
    full_precision: bool
    algorithm: precisions.Algorithm | None
    return_residual: bool
    implementation: Implementation
    split: Split = Split()
    """Of the sequence."""
    offsets: range | None = None
    """With a split, what `query_offset` lies in, if that is known."""
    odd_seeds: bool = True
    """Tells the kernels which hash dropout has. Only saved programs have the other."""


class Separate(NamedTuple):
    query: Annotated[jax.Array, Buffer("tkgh")]
    key: Annotated[jax.Array, Buffer("skh")]
    value: Annotated[jax.Array, Buffer("skv")]

    @property
    def scores_shape(self) -> tuple[int, ...]:
        """`[..., N, T, S]`"""
        *batch, queries, kv_heads, group, _ = self.query.shape
        return *batch, kv_heads * group, queries, self.key.shape[-3]

    def as_given(self) -> list[jax.Array]:
        *rows, kv_heads, group, size = self.query.shape
        return [stand_in((*rows, kv_heads * group, size), self.query.dtype), self.key, self.value]


class Packed(NamedTuple):
    qkv: Annotated[jax.Array, Buffer("txkh")]


class Operands(NamedTuple):
    """Each has the whole batch's shape, but for a mask and a bias, which broadcast to it."""

    heads: Separate | Packed
    """The first holds the queries, and the last the values."""
    sinks: Annotated[jax.Array | None, Buffer("kg")] = None
    query_ids: Annotated[jax.Array | None, Buffer("t")] = None
    key_ids: Annotated[jax.Array | None, Buffer("s")] = None
    query_offset: Annotated[jax.Array | None, Buffer("")] = None
    scale_factor: Annotated[jax.Array | None, Buffer("")] = None
    """A traced scale. That of the options is then 1."""
    key_ranges: Annotated[jax.Array | None, Buffer("tq")] = None
    """Each query's first key, and the one after its last. `ranges.py` adds a third word."""
    query_ranges: Annotated[jax.Array | None, Buffer("sq")] = None
    # The last two axes of these four may have size 1.
    mask: Annotated[jax.Array | None, Buffer("mn", shared=True)] = None
    head_mask: Annotated[jax.Array | None, Buffer("kgmn", shared=True)] = None
    bias: Annotated[jax.Array | None, Buffer("ij", shared=True)] = None
    head_bias: Annotated[jax.Array | None, Buffer("kgij", shared=True)] = None
    dropout_rate: Annotated[jax.Array | None, Buffer("")] = None
    row_seeds: Annotated[jax.Array | None, Buffer("ktg")] = None
    key_seeds: Annotated[jax.Array | None, Buffer("s")] = None

    def with_heads(self, name: Literal["mask", "bias"]) -> jax.Array | None:
        """`[..., K, G, T, S]`, or with size 1 for any of those."""
        plain = getattr(self, name)
        return getattr(self, f"head_{name}") if plain is None else plain[..., None, None, :, :]


def parse_heads(
    query: ArrayLike, key: ArrayLike, value: ArrayLike, axis_name: AxisName = None
) -> Separate:
    q, k, v = checks.promote(*map(checks.float_array, Separate._fields, (query, key, value)))
    for name, x in zip(Separate._fields, (q, k, v), strict=True):
        if x.ndim < 3 or x.shape[-1] == 0:
            raise ValueError(
                f"{name} must be [..., tokens, heads, head size] with a head size of at least 1, "
                f"got shape {x.shape}"
            )
    (queries, heads, size), (keys, kv_heads, key_size) = q.shape[-3:], k.shape[-3:]
    if key_size != size:
        raise ValueError(f"key must have the head size of query, {size}, got {key_size}")
    if v.shape[-3:-1] != (keys, kv_heads):
        raise ValueError(
            f"value must have the tokens and heads of key, {(keys, kv_heads)}, got {v.shape[-3:-1]}"
        )
    group = count_group(heads, kv_heads, "key")
    batch = checks.broadcast_shapes(query=q.shape[:-3], key=k.shape[:-3], value=v.shape[:-3])
    whole = next((x for x in (q, k, v) if x.shape[:-3] == batch), q)
    q, k, v = (checks.broadcast_widely(x, batch, 3, like=whole) for x in (q, k, v))
    # The kernels need a head whole, and the partitioner gets some products of divided ones wrong.
    q, k, v = (gather_along(x, [x.ndim - 1]) for x in (q, k, v))
    k, v = key_heads.beside_queries(q, k, v, Split.of(axis_name, q, -3))
    if k.shape[-2] != kv_heads:
        kv_heads, group = k.shape[-2], heads // k.shape[-2]
    return Separate(q.reshape(*batch, queries, kv_heads, group, size), k, v)


def count_group(heads: int, kv_heads: int, keys_name: str) -> int:
    """How many query heads share a key head."""
    group = heads // kv_heads if kv_heads else 1
    if group * kv_heads != heads:
        raise ValueError(
            f"The heads of query must be a multiple of the {kv_heads} heads of {keys_name}, "
            f"got {heads}"
        )
    return group


def parse_packed(qkv: ArrayLike) -> Packed:
    x = checks.float_array("qkv", qkv)
    if x.ndim < 4 or x.shape[-3] != 3 or x.shape[-1] == 0:
        raise ValueError(f"qkv must be [..., tokens, 3, heads, head size], got shape {x.shape}")
    return Packed(x)


def ungroup(options: Options, out: jax.Array, lse: jax.Array | None) -> Result:
    """The public result, from `out [..., T, K, G, Hv]` and `lse [..., K, T, G]`."""
    *rows, kv_heads, group, size = out.shape
    out = out.reshape(*rows, kv_heads * group, size)
    if lse is None or not options.return_residual:
        return out
    return out, lse.swapaxes(-2, -3).reshape(*rows, kv_heads * group)


def parse(
    heads: Separate | Packed,
    *,
    window: Window,
    scale: ArrayLike | None,
    logits_soft_cap: float | None,
    sinks: ArrayLike | None,
    segment_ids: SegmentIds | None,
    query_offset: ArrayLike | None,
    return_residual: bool,
    precision: jax.lax.PrecisionLike,
    implementation: Implementation,
    axis_name: AxisName = None,
) -> tuple[Options, Operands]:
    first = heads[0]
    batch, queries, size = first.shape[:-4], first.shape[-4], first.shape[-1]
    if isinstance(heads, Packed):
        keys, grouping = queries, (first.shape[-2], 1)
    else:
        keys, grouping = heads.key.shape[-3], (first.shape[-3], first.shape[-2])
    if not is_static(size, heads[-1].shape[-1]):
        raise ValueError("The head sizes of query, key and value must not be symbolic")
    dtype = checks.sum_type(first)
    operands, split = Operands(heads), Split.of(axis_name, first, -4)
    split.check_divides(queries, "queries")
    if query_offset is not None:
        offset = checks.index_array("query_offset", query_offset)
        operands = operands._replace(
            query_offset=checks.broadcast_to("query_offset", offset, batch)
        )
    elif queries != keys:
        raise ValueError(
            f"query_offset is required with {queries} queries and {keys} keys: pass 0 to align the "
            f"first query with the first key, or {split.whole(keys - queries)} to align the last "
            "with the last"
        )
    if not checks.is_concrete(scale):
        factor = checks.array("scale", scale)
        if factor.ndim or jnp.iscomplexobj(factor) or factor.dtype == bool:
            raise TypeError(f"scale must be a real scalar, got {jax.typeof(factor)}")
        factor = broadcast_over_batch(factor.astype(dtype), batch, 0, like=first)
        operands, scale = operands._replace(scale_factor=factor), 1.0
    if sinks is not None:
        sinks = checks.float_array("sinks", sinks)
        if sinks.shape != (math.prod(grouping),):
            raise ValueError(
                f"sinks must have one logit for each of the {math.prod(grouping)} query heads, "
                f"got shape {sinks.shape}"
            )
        sinks = key_heads.in_whole_groups(sinks, 0, grouping[0]).astype(dtype).reshape(grouping)
        operands = operands._replace(sinks=broadcast_over_batch(sinks, batch, 2, like=first))
    if segment_ids is not None:
        query_ids, key_ids = ids.parse(split, segment_ids, batch, queries, keys)
        operands = operands._replace(query_ids=query_ids, key_ids=key_ids)
    options = Options(
        *parse_window(window),
        size**-0.5 if scale is None else checks.real("scale", scale, dtype),
        checks.soft_cap("logits_soft_cap", logits_soft_cap, dtype),
        *precisions.parse(precision, first.dtype),
        checks.flag("return_residual", return_residual),
        resolve(implementation),
        split,
    )
    if split and checks.is_concrete(query_offset):
        offsets = np.asarray(0 if query_offset is None else query_offset).ravel().tolist() or [0]
        options = options._replace(offsets=range(min(offsets), max(offsets) + 1))
    return options, operands


def parse_window(window: Any, name: str = "window") -> tuple[int, int]:
    if not checks.is_concrete(window):
        raise TypeError(f"{name} must be a static pair (left, right), got a traced value")
    if hasattr(window, "__index__") and jnp.ndim(window) == 0:
        w = int(window)
        raise TypeError(
            f"window must be a pair (left, right), got {w}, which libraries read in three ways. "
            f"Pass ({w - 1}, 0) for {w} keys with the query's own (Hugging Face's sliding_window), "
            f"({w}, 0) for {w} earlier keys and the query's own, or ({w}, {w}) for {w} each way."
        )
    is_unordered_or_text = isinstance(window, Set | Mapping | str | bytes)
    if is_unordered_or_text or not hasattr(window, "__len__") or len(window) != 2:
        raise TypeError(f"{name} must be a pair (left, right) of integers or None, got {window!r}")
    left, right = (
        UNBOUNDED
        if side is None
        else min(checks.integer(f"each side of {name}", side, 0), UNBOUNDED)
        for side in window
    )
    return left, right


def parse_local_window(size: Any, is_causal: bool) -> tuple[int, int]:
    """As `jax.nn` reads these two."""
    if size is None or (hasattr(size, "__index__") and jnp.ndim(size) == 0):
        size = (size, size)
    left, right = parse_window(size, "local_window_size")
    return left, 0 if checks.flag("is_causal", is_causal) else right
