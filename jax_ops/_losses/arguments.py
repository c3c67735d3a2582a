"""Checks the arguments, and puts them in one form for the kernels and the reference."""

import dataclasses
import itertools
from collections.abc import Sequence
from typing import Annotated, Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import PartitionSpec
from jax.typing import ArrayLike

from jax_ops._core import checks
from jax_ops._core.buffers import Buffer
from jax_ops._core.implementation import Implementation, resolve
from jax_ops._core.split import AxisName, Split
from jax_ops._core.symbolic import is_static
from jax_ops._losses.models import Model

Reduction = Literal["none", "sum", "mean"]

# The head's float32 gradient is read and written once for each chunk. With fewer rows than this,
# that traffic would outlast the chunk's products.
_LEAST_CHUNK_ROWS = 2048
_CHUNK_ELEMENTS = 2**28


class Options(NamedTuple):
    reduction: str
    is_weighted: bool
    implementation: Implementation
    beta: float = 0.0
    student_soft_cap: float = 0.0
    teacher_soft_cap: float = 0.0
    renormalize: bool = False
    return_aux: bool = False
    chunk_size: int | None = None
    may_join_chunks: bool = False
    """The caller left their size to us."""
    padding: int = 0
    """So many of the last classes only align the rows."""
    split: Split = Split()
    """Of the classes."""
    row_spec: PartitionSpec = PartitionSpec()
    """The mesh axes over which each device chunks its own rows."""


_PerRow = Annotated[jax.Array, Buffer("", shared=True)]
_OptionalPerRow = Annotated[jax.Array | None, Buffer("", shared=True)]


class Factors(NamedTuple):
    """What a row's loss depends on besides its logits."""

    temperature: _PerRow
    weights: _PerRow
    """Unless `is_weighted`, a single 1 with an axis for each of the rows'."""
    labels: _OptionalPerRow
    hard_weight: _OptionalPerRow = None
    """None without a teacher."""
    label_smoothing: _OptionalPerRow = None
    z_loss: _OptionalPerRow = None
    teacher_ids: Annotated[jax.Array | None, Buffer("k")] = None
    teacher_log_probs: Annotated[jax.Array | None, Buffer("o")] = None
    """`settle` adds one more outcome, for all the other classes."""


SCALARS = ("temperature", "hard_weight", "label_smoothing", "z_loss")
"""The factors that all rows share."""


class Operands(NamedTuple):
    student: Annotated[jax.Array, Buffer("v")]
    teacher: Annotated[jax.Array | None, Buffer("v")]
    factors: Factors

    @classmethod
    def of(cls, logits: Sequence[jax.Array], factors: Factors) -> "Operands":
        """From the student's logits, and any teacher's."""
        pair = checks.promote_loss_pair(*logits) if len(logits) == 2 else (logits[0], None)
        return cls(pair[0], pair[1], factors)


class LinearOperands(NamedTuple):
    factors: Factors
    student_hidden: jax.Array
    student_head: jax.Array
    student_bias: jax.Array | None
    teacher_hidden: jax.Array | None = None
    teacher_head: jax.Array | None = None
    teacher_bias: jax.Array | None = None

    @property
    def models(self) -> list[Model]:
        """The student, and any teacher."""
        return [Model._make(x) for x in (self[1:4], self[4:]) if x[0] is not None]

    def with_models(self, models: Sequence[Model]) -> "LinearOperands":
        return LinearOperands(self.factors, *models[0], *itertools.chain(*models[1:]))


def parse_rows(
    student: jax.Array | Model,
    temperature: ArrayLike,
    weights: ArrayLike | None,
    labels: ArrayLike | None,
    reduction: Reduction,
    axis_name: AxisName,
    implementation: Implementation,
) -> "Arguments":
    """What every loss takes."""
    shape = student.logits_shape if isinstance(student, Model) else student.shape
    by_class = student.head if isinstance(student, Model) else student
    rows, dtype, split = shape[:-1], checks.sum_type(by_class), Split.of(axis_name, by_class, -1)
    split.check_divides(shape[-1], "classes")
    shape = *rows, split.whole(shape[-1])
    factors = Factors(
        _scalar("temperature", temperature, dtype, *checks.divisor_range(dtype)),
        jnp.ones((1,) * len(rows), dtype) if weights is None else _weights(weights, rows, dtype),
        None if labels is None else _per_row("labels", checks.index_array("labels", labels), rows),
    )
    options = Options(
        checks.choice("reduction", reduction, ("none", "sum", "mean")),
        weights is not None,
        resolve(implementation),
        split=split,
    )
    is_read = None
    if checks.is_concrete((labels, weights)) and is_static(shape[-1]):
        is_read = np.asarray(1 if weights is None else weights) != 0
        if labels is not None:
            is_read = is_read & (np.asarray(labels) >= 0)
            _check_classes("labels", np.where(is_read, np.asarray(labels), 0), shape[-1])
    return Arguments(options, factors, shape, is_read)


@dataclasses.dataclass(frozen=True)
class Arguments:
    """Each method checks some more of them, and adds those."""

    options: Options
    factors: Factors
    shape: tuple[int, ...]
    """Of the logits, with the classes of all devices."""
    is_read: np.ndarray | None
    """Whether each row has a weight, if that is known. The others may hold anything."""

    def against_labels(
        self,
        label_smoothing: ArrayLike,
        z_loss: ArrayLike,
        logits_soft_cap: float | None,
        return_aux: bool,
    ) -> "Arguments":
        if self.factors.labels is None:
            raise TypeError("labels must be integers, got None")

        def optional(name: str, value: ArrayLike, most: float) -> jax.Array | None:
            x = _scalar(name, value, self._dtype, 0, most)
            return x if _may_be_set(value) else None

        return self._with(
            self.options._replace(
                student_soft_cap=checks.soft_cap("logits_soft_cap", logits_soft_cap, self._dtype),
                return_aux=checks.flag("return_aux", return_aux),
            ),
            self.factors._replace(
                label_smoothing=optional("label_smoothing", label_smoothing, 1),
                z_loss=optional("z_loss", z_loss, float(np.finfo(self._dtype).max)),
            ),
        )

    def against_teacher(
        self,
        beta: float,
        hard_weight: ArrayLike,
        student_soft_cap: float | None,
        teacher_soft_cap: float | None = None,
    ) -> "Arguments":
        share = _scalar("hard_weight", hard_weight, self._dtype, 0, 1)
        if self.factors.labels is None and _may_be_set(hard_weight):
            raise ValueError("hard_weight needs labels: pass them, or leave hard_weight at 0")
        beta = checks.real("beta", beta)
        if not 0 <= beta <= 1:
            raise ValueError(f"beta must be from 0 to 1, got {beta}")
        options = self.options._replace(
            beta=beta,
            student_soft_cap=checks.soft_cap("student_soft_cap", student_soft_cap, self._dtype),
            teacher_soft_cap=checks.soft_cap("teacher_soft_cap", teacher_soft_cap, self._dtype),
        )
        return self._with(options, self.factors._replace(hard_weight=share))

    def with_list(
        self, teacher_log_probs: ArrayLike, teacher_ids: ArrayLike, renormalize: bool
    ) -> "Arguments":
        log_probs = checks.float_array("teacher_log_probs", teacher_log_probs)
        ids = checks.index_array("teacher_ids", teacher_ids)
        *rows, classes = self.shape
        if log_probs.ndim == 0 or list(log_probs.shape[:-1]) != rows or log_probs.shape[-1] == 0:
            raise ValueError(
                f"teacher_log_probs must be [{', '.join([*map(str, rows), 'k'])}] with k > 0, "
                f"got shape {log_probs.shape}"
            )
        if ids.shape != log_probs.shape:
            raise ValueError(
                f"teacher_ids must have the shape of teacher_log_probs, {log_probs.shape}, "
                f"got {ids.shape}"
            )
        if self.is_read is not None and checks.is_concrete(teacher_ids):
            listed = np.asarray(teacher_ids, np.int64)
            _check_list(np.where(self.is_read[..., None], listed, -1), classes)
        constant = jax.lax.stop_gradient(log_probs.astype(self._dtype))
        return self._with(
            self.options._replace(renormalize=checks.flag("renormalize", renormalize)),
            self.factors._replace(teacher_ids=ids, teacher_log_probs=constant),
        )

    def in_chunks(self, chunk_size: int | None) -> "Arguments":
        size = _parse_chunk_size(chunk_size, self.shape[-1] // self.options.split.count)
        return self._with(
            self.options._replace(chunk_size=size, may_join_chunks=chunk_size is None), self.factors
        )

    @property
    def _dtype(self) -> np.dtype:
        return self.factors.temperature.dtype

    def _with(self, options: Options, factors: Factors) -> "Arguments":
        return dataclasses.replace(self, options=options, factors=factors)


def _parse_chunk_size(chunk_size: int | None, classes: int) -> int:
    if chunk_size is not None:
        return checks.integer("chunk_size", chunk_size, least=1)
    # A power of two, since that mostly divides the rows into whole tiles of the products.
    fitting = _CHUNK_ELEMENTS >> (classes - 1).bit_length() if is_static(classes) else 0
    return max(_LEAST_CHUNK_ROWS, fitting)


def _may_be_set(scalar: ArrayLike) -> bool:
    return isinstance(scalar, jax.core.Tracer) or bool(np.any(jax.device_get(scalar)))


def _scalar(name: str, value: Any, dtype: np.dtype, least: float, most: float) -> jax.Array:
    with np.errstate(over="ignore"):  # That is reported below.
        x = checks.array(name, value)
    if x.ndim or jnp.iscomplexobj(x):
        raise ValueError(f"{name} must be a real scalar, got {jax.typeof(x)}")
    if not isinstance(value, jax.core.Tracer) and not least <= float(value) <= most:
        kind = "positive, and " if least else ""
        raise ValueError(f"{name} must be {kind}from {least:.0g} to {most:.0g}, got {value}")
    return x.astype(dtype)


def _weights(weights: ArrayLike, rows: tuple[int, ...], dtype: np.dtype) -> jax.Array:
    x = checks.array("weights", weights)
    if jnp.iscomplexobj(x):
        raise TypeError(f"weights must be real or boolean, got {x.dtype}")
    return _per_row("weights", x.astype(dtype), rows)


def _check_classes(name: str, indices: np.ndarray, classes: int) -> None:
    if (largest := indices.max(initial=0)) >= classes:
        raise ValueError(
            f"{name} must be below the {classes} classes, or negative to be ignored, got {largest}"
        )


def _check_list(ids: np.ndarray, classes: int) -> None:
    _check_classes("teacher_ids", ids, classes)
    ids = np.sort(ids)
    repeated = ids[..., 1:][(ids[..., 1:] == ids[..., :-1]) & (ids[..., 1:] >= 0)]
    if repeated.size:
        raise ValueError(f"teacher_ids must be distinct in each row, got {repeated[0]} twice")


def _per_row(name: str, x: jax.Array, rows: tuple[int, ...]) -> jax.Array:
    # Broadcasting [B] against [B, T] would quietly line it up with the wrong axis.
    if x.ndim not in (0, len(rows)):
        raise ValueError(f"{name} must have one entry for each row, {rows}, got shape {x.shape}")
    return checks.broadcast_to(name, x, rows)
