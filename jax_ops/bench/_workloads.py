"""Reads workloads.toml."""

import dataclasses
import importlib.resources
import tomllib
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from jax_ops.bench import (
    _attention,
    _batch_fc,
    _decode,
    _ensemble,
    _losses,
    _pooling,
    _sweeps,
    _token_losses,
)
from jax_ops.bench._case import Case, under_vmap

_FAMILIES: dict[str, Callable[..., Case]] = {
    "attention": _attention.attention,
    "layer": _attention.attention,
    "decode": _decode.decode,
    "kl_div": _losses.kl_div,
    "distillation_loss": _losses.distillation_loss,
    "linear_distillation_loss": _losses.linear_distillation_loss,
    "loss": _token_losses.loss,
    "avg_pool3d": _pooling.avg_pool3d,
    "pooling": _pooling.pooling,
    "batch_fc": _batch_fc.batch_fc,
    "ensemble_reduce": _ensemble.ensemble_reduce,
}
_SWEEP = "-sweep"


@dataclasses.dataclass(frozen=True)
class Workload:
    name: str
    parameters: Mapping[str, Any]
    targets: Sequence[float | None] = (None, None)

    @property
    def is_float64(self) -> bool:
        return self.parameters["dtype"] == "float64"

    def build(self) -> Case:
        family = self.name.split("/")[0]
        parameters = dict(self.parameters)
        calls = parameters.pop("vmap", None)
        case = _FAMILIES[family.removesuffix(_SWEEP)](**parameters)
        if calls:
            case = under_vmap(case, calls)
        # PyTorch compiles for far longer than the rest of a sweep takes.
        return dataclasses.replace(case, torch_peers={}) if family.endswith(_SWEEP) else case


def select(names: Sequence[str]) -> list[Workload]:
    """The workloads with these names, or in these families; for no names, all but the sweeps."""
    text = importlib.resources.files("jax_ops.bench").joinpath("workloads.toml").read_text()
    workloads = []
    for family, rows in tomllib.loads(text).items():
        for name, row in rows.items():
            targets = row.pop("target", (None, None))
            workloads.append(Workload(f"{family}/{name}", row, targets))
    if not names:
        return workloads
    known = ", ".join([*(w.name for w in workloads), *(f + _SWEEP for f in _sweeps.SWEEPS)])
    workloads += [
        Workload(f"{family}{_SWEEP}/{name}", row, (target,) * 2)
        for family, (points, target) in _sweeps.SWEEPS.items()
        for name, row in points()
    ]

    def matches(workload: Workload, name: str) -> bool:
        return name in (workload.name, *workload.name.split("/"))

    for name in names:
        if not any(matches(workload, name) for workload in workloads):
            raise ValueError(f"No workload or family is named {name!r}. The workloads are: {known}")
    return [w for w in workloads if any(matches(w, name) for name in names)]
