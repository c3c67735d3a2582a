"""The benchmark's table, JSON and chart."""

import dataclasses
import json
from collections.abc import Sequence
from pathlib import Path

import jax

import jax_ops
from jax_ops.bench._measure import MODES, OURS, Row

_MOST_LINES = 20


def table(rows: Sequence[Row]) -> str:
    """Markdown, with the peers that did not run listed below it."""
    lines = [
        [
            "Workload",
            "Mode",
            "Floor µs",
            "Ours µs",
            "Best peer µs",
            "Speed-up",
            "Target",
            "Memory MB (peer's)",
            "Other peers µs",
        ]
    ]
    for row in rows:
        best, speedup = row.best_peer, row.speedup
        memory = [(row.temporary_bytes | row.peak_bytes).get(name or "") for name in (OURS, best)]
        ours_memory, peer_memory = (
            "-" if size is None else f"{size / 1e6:,.1f}" for size in memory
        )
        others = [f"{_time(t)} {name}" for name, t in row.times.items() if name not in (OURS, best)]
        lines.append([
            row.workload,
            row.mode,
            "-" if row.floor is None else _time(row.floor),
            _time(row.times[OURS]) if OURS in row.times else "FAILED",
            f"{_time(row.times[best])} {best}" if best else "-",
            (f"{speedup:.2f}" if speedup else "-") + (f" ({row.caveat})" if row.caveat else ""),
            f"{row.target or '-'}{' (short)' if row.is_short else ''}",
            f"{ours_memory} ({peer_memory})",
            ", ".join(others),
        ])  # fmt: skip
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    lines.insert(1, ["-" * width for width in widths])
    text = ["| " + " | ".join(map(str.ljust, line, widths)) + " |" for line in lines]

    skipped: dict[tuple[str, str], dict[str, None]] = {}
    for row in rows:
        for item in row.skipped.items():
            skipped.setdefault(item, {})[row.workload] = None
    notes = [
        f"{name} did not run {', '.join(names)}: {why}" for (name, why), names in skipped.items()
    ]
    notes += [f"Our operators take {r.share:.0%} of {r.workload}" for r in rows if r.share]
    return "\n".join([*text, "", *notes])


def write_json(rows: Sequence[Row], path: Path) -> None:
    report = {
        "device": jax.devices()[0].device_kind,
        "jax": jax.__version__,
        "jax_ops": jax_ops.__version__,
        "time_unit": "microseconds",
        "rows": [
            dataclasses.asdict(r)
            | {"best_peer": r.best_peer, "speedup": r.speedup, "caveat": r.caveat}
            for r in rows
        ],
    }
    path.write_text(json.dumps(report, indent=1) + "\n")


def write_plot(rows: Sequence[Row], path: Path) -> None:
    """A dot for each speed-up, on a log axis so that losses show as clearly as wins.

    Whole steps come first, and rows with a caveat are left out. Many workloads share a line for
    each family.
    """
    from matplotlib.figure import Figure

    rows = [row for row in rows if row.speedup and not row.caveat]
    is_crowded = len({row.workload for row in rows}) > _MOST_LINES
    lines: dict[str, list[tuple[str, float]]] = {}
    for row in sorted(rows, key=lambda row: row.mode != "step"):
        name = row.workload.split("/")[0] if is_crowded and row.mode != "step" else row.workload
        lines.setdefault(name, []).append((row.mode, row.speedup or 1))

    figure = Figure(figsize=(9, 1.2 + 0.34 * len(lines)), layout="constrained")
    axes = figure.subplots()
    for mode, shift in zip(("step", *MODES), (0, -0.15, 0.15), strict=True):
        dots = [
            (x, y + shift) for y, line in enumerate(lines.values()) for m, x in line if m == mode
        ]
        axes.scatter([x for x, _ in dots], [y for _, y in dots], 30, alpha=0.7, label=mode)
    spans = [[f"{end(x for _, x in line):.2f}" for end in (min, max)] for line in lines.values()]
    ranges = axes.secondary_yaxis("right")
    ranges.set_yticks(range(len(lines)), [" to ".join(dict.fromkeys(ends)) for ends in spans])
    axes.set_yticks(range(len(lines)), list(lines))
    axes.invert_yaxis()
    axes.grid(axis="y", alpha=0.3)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log", base=2)
    axes.xaxis.set_major_formatter("{x:g}")
    axes.set_xlabel("Speed-up over the best peer")
    figure.legend(loc="outside upper center", ncols=3, frameon=False)
    figure.savefig(path)


def _time(microseconds: float) -> str:
    return f"{microseconds:,.{1 if microseconds < 100 else 0}f}"
