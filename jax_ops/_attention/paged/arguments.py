"""The operands of `paged_attention`, with query heads grouped as for the other functions."""

from collections.abc import Callable
from typing import Annotated, NamedTuple, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jax_ops._attention.arguments import (
    Options,
    Result,
    Separate,
    Window,
    count_group,
    parse_window,
)
from jax_ops._attention.key_heads import in_whole_groups
from jax_ops._core import checks
from jax_ops._core.buffers import Buffer
from jax_ops._core.sharding import gather_along
from jax_ops._core.symbolic import is_static

_PAGE_STEP = 16


class Operands(NamedTuple):
    """The rows share the pool, so theirs is a core axis. Only `vmap` gives these batch axes."""

    query: Annotated[jax.Array, Buffer("btkgh")]
    key_pages: Annotated[jax.Array, Buffer("askh", shared=True)]
    value_pages: Annotated[jax.Array, Buffer("askv", shared=True)]
    page_table: Annotated[jax.Array, Buffer("bl")]
    lengths: Annotated[jax.Array, Buffer("b")]
    sinks: Annotated[jax.Array | None, Buffer("bkg")] = None
    scale_factor: Annotated[jax.Array | None, Buffer("b")] = None
    key_scale: Annotated[jax.Array | None, Buffer("k", shared=True)] = None
    value_scale: Annotated[jax.Array | None, Buffer("k", shared=True)] = None


class Results(NamedTuple):
    out: Annotated[jax.Array, Buffer("btkgv")]
    lse: Annotated[jax.Array | None, Buffer("bktg", optional=True)] = None


def parse_heads(query: ArrayLike, key_pages: ArrayLike, value_pages: ArrayLike) -> Separate:
    """The queries take the common type. The pages keep theirs, since a cast would copy them."""
    q = checks.float_array("query", query)
    k, v = _pages("key_pages", key_pages), _pages("value_pages", value_pages)
    if q.ndim != 4 or q.shape[-1] == 0:
        raise ValueError(
            f"query must be [rows, tokens, heads, head size] with a head size of at least 1, "
            f"got shape {q.shape}"
        )
    if k.shape[-1] != q.shape[-1]:
        raise ValueError(
            f"key_pages must have the head size of query, {q.shape[-1]}, got {k.shape[-1]}"
        )
    if (v.dtype, v.shape[:-1]) != (k.dtype, k.shape[:-1]):
        raise ValueError(
            f"value_pages must have the type, pages and heads of key_pages, {k.dtype} "
            f"{k.shape[:-1]}, got {v.dtype} {v.shape[:-1]}"
        )
    if k.dtype != jnp.float8_e4m3fn:
        q = q.astype(jnp.result_type(q, k))
    # The kernels need a page's slots and a head whole, and the partitioner fails on divided ones.
    q, k, v = gather_along(q, [3]), gather_along(k, [1, 3]), gather_along(v, [1, 3])
    *rows, heads, size = q.shape
    group = count_group(heads, k.shape[-2], "key_pages")
    q = in_whole_groups(q, 2, k.shape[-2])
    return Separate(q.reshape(*rows, k.shape[-2], group, size), k, v)


def parse_sinks(sinks: ArrayLike | None, heads: Separate) -> jax.Array | None:
    if sinks is None:
        return None
    x = checks.float_array("sinks", sinks)
    return in_whole_groups(x, 0, heads.key.shape[-2]) if x.ndim else x


def _pages(name: str, value: ArrayLike) -> jax.Array:
    x = checks.float_array(name, value, or_else=jnp.float8_e4m3fn)
    if x.ndim != 4 or x.shape[-1] == 0:
        raise ValueError(
            f"{name} must be [pages, page size, heads, head size] with a head size of at least 1, "
            f"got shape {x.shape}"
        )
    size = x.shape[1]
    if not is_static(size) or size == 0 or size % _PAGE_STEP:
        raise ValueError(
            f"{name} must have a static page size that is a positive multiple of {_PAGE_STEP}, "
            f"got {size}"
        )
    return x


def parse_table(
    heads: Separate, page_table: ArrayLike, lengths: ArrayLike, window: Window
) -> tuple[jax.Array, jax.Array]:
    (rows, queries), (pages, page_size) = heads.query.shape[:2], heads.key.shape[:2]
    table = checks.index_array("page_table", page_table)
    counts = checks.broadcast_to("lengths", checks.index_array("lengths", lengths), (rows,))
    if table.ndim != 2 or table.shape[0] != rows:
        raise ValueError(f"page_table must be [{rows}, pages of a row], got shape {table.shape}")
    columns = table.shape[1]
    if not (checks.is_concrete(lengths) and is_static(queries, pages, columns)):
        return table, counts

    ends = np.asarray(lengths).reshape(-1, 1)
    if (bad := ends[(ends < 0) | (ends > columns * page_size)]).size:
        raise ValueError(
            f"lengths must be from 0 to the {columns * page_size} positions of a row of "
            f"page_table, got {bad[0]}"
        )
    if checks.is_concrete(page_table) and queries:
        entries, starts = np.asarray(page_table), np.arange(columns, dtype=np.int64) * page_size
        first = ends.astype(np.int64) - queries - parse_window(window)[0]
        is_seen = (first < starts + page_size) & (starts < ends)
        if (bad := np.argwhere(is_seen & ((entries < 0) | (entries >= pages)))).size:
            raise ValueError(
                f"page_table must hold pages from 0 and below {pages} wherever a query looks, "
                f"got {entries[tuple(bad[0])]} at {bad[0].tolist()}"
            )
    return table, counts


def parse_scale(name: str, value: ArrayLike | None, heads: Separate) -> jax.Array | None:
    if value is None:
        return None
    scale = checks.float_array(name, value).astype(checks.sum_type(heads.query))
    return checks.broadcast_to(name, scale, heads.key.shape[2:3])


_Compute = Callable[[Options, Operands], Result]


def without_gradient(function: _Compute) -> _Compute:
    """Goes inside `jit`, since `custom_jvp` alone fails on a NumPy array that `vmap` maps."""

    def refuse(*_: object) -> NoReturn:
        raise TypeError(
            "paged_attention is for decoding, and has no gradient. Train with "
            "dot_product_attention, or pass the operands through jax.lax.stop_gradient."
        )

    guarded = jax.custom_jvp(function, nondiff_argnums=(0,))
    guarded.defjvp(refuse)
    return guarded
