"""Recovers a known shift of an MRI volume by maximising local normalised cross-correlation.

The volume is the anatomical scan that ships with nibabel.
"""

import argparse
from collections.abc import Sequence
from pathlib import Path

import jax
import jax.numpy as jnp
import nibabel
import numpy as np
import optax
from flax import nnx
from matplotlib.figure import Figure
from tqdm import trange

import jax_ops

TRUE_SHIFT = (1.5, -2.0, 1.0)  # In voxels.


def load_volume() -> jax.Array:
    scan = nibabel.load(Path(nibabel.__file__).parent / "tests" / "data" / "anatomical.nii")
    volume = np.asarray(scan.dataobj, np.float32)
    return jnp.asarray((volume - volume.mean()) / volume.std())


def translate(volume: jax.Array, shift: jax.Array) -> jax.Array:
    points = jnp.indices(volume.shape) - shift[:, None, None, None]
    return jax.scipy.ndimage.map_coordinates(volume, list(points), order=1, mode="nearest")


def local_correlation(a: jax.Array, b: jax.Array, window: int = 9) -> jax.Array:
    moments = jnp.stack([a, b, a * a, b * b, a * b])
    mean_a, mean_b, aa, bb, ab = jax_ops.avg_pool3d(moments, window, stride=1)
    variances = (aa - mean_a**2) * (bb - mean_b**2)
    return ((ab - mean_a * mean_b) ** 2 / (variances + 1e-5)).mean()


class Translation(nnx.Module):
    def __init__(self) -> None:
        self.shift = nnx.Param(jnp.zeros(3))

    def __call__(self, volume: jax.Array) -> jax.Array:
        return translate(volume, self.shift[...])


@nnx.jit
def step(model: Translation, optimizer: nnx.Optimizer, moving: jax.Array, fixed: jax.Array) -> None:
    optimizer.update(model, nnx.grad(lambda m: -local_correlation(m(moving), fixed))(model))


def main(argv: Sequence[str] | None = None) -> np.ndarray:
    """Returns the shift that it found."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=200)
    parser.add_argument("--plot", type=Path, default=Path("register_mri.png"))
    arguments = parser.parse_args(argv)

    moving = load_volume()
    # Another contrast, as from another scanner, which a squared difference could not match.
    fixed = 3 - 2 * translate(moving, jnp.array(TRUE_SHIFT))
    model = Translation()
    schedule = optax.cosine_decay_schedule(0.2, arguments.steps)
    optimizer = nnx.Optimizer(model, optax.adam(schedule), wrt=nnx.Param)
    shifts = []
    for _ in trange(arguments.steps):
        step(model, optimizer, moving, fixed)
        shifts.append(np.asarray(model.shift[...]))
    print(f"True shift {TRUE_SHIFT}, found {shifts[-1].round(2)}")

    figure = Figure(layout="constrained")
    axes = figure.subplots(subplot_kw={"xlabel": "Step", "ylabel": "Shift in voxels"})
    axes.plot(shifts, label=["depth", "height", "width"])
    axes.hlines(TRUE_SHIFT, 0, arguments.steps, "gray", "dotted", label="true")
    axes.legend()
    figure.savefig(arguments.plot)
    return shifts[-1]


if __name__ == "__main__":
    main()
