"""The shapes in which TPUs are rented, and which device meshes map onto them without splitting an axis.

The shapes are those of utils/accelerator_to_spec_map.py in MaxText 0.2.5.
"""

from collections.abc import Sequence
from itertools import combinations
from math import prod

from meshplan.catalog.hardware import chip_of
from meshplan.spec.base import divisors
from meshplan.spec.cluster import Cluster
from meshplan.spec.hardware import Hardware

Shape = tuple[int, ...]

_FLAT = ((1, 1), (2, 2), (2, 4), (4, 4), (4, 8), (8, 8), (8, 16), (16, 16))
_BELOW_A_CUBE = ((2, 2, 1), (2, 2, 2), (2, 2, 4), (2, 4, 4))
_SMALL_SHAPES: dict[str, tuple[Shape, ...]] = {
    "tpu-v4": _BELOW_A_CUBE,
    "tpu-v5e": _FLAT,
    "tpu-v5p": _BELOW_A_CUBE,
    "tpu-v6e": _FLAT,
    "tpu-v7": ((1, 1, 1), *_BELOW_A_CUBE),
}
_CUBE_EDGE = 4  # larger slices of a 3D torus are stacked from cubes of 4 × 4 × 4 chips
_MOST_CUBES_IN_A_ROW = 63


def devices_per_chip(chip: Hardware) -> int:
    """JAX sees a TPU v7 as two devices."""
    return 2 if chip.name == "tpu-v7" else 1


def slice_count(cluster: Cluster) -> int:
    """As stated, or else the fewest equal slices that hold the chips."""
    chip = chip_of(cluster)
    if cluster.slices or chip.fabric != "torus":
        return cluster.slices or 1
    return next(count for count in divisors(cluster.chips) if cluster.chips <= count * chip.scale_up_domain)


def slice_shape(chip: Hardware, chips: int) -> Shape | None:
    """Chips along each axis of the torus. None if this generation has no slice of that size."""
    for shape in _SMALL_SHAPES.get(chip.name, ()):
        if prod(shape) == chips:
            return shape
    cubes, spare = divmod(chips, _CUBE_EDGE**3)
    if spare or chips > chip.scale_up_domain or chip.name not in _SMALL_SHAPES or chip.torus_axes != 3:
        return None
    stacks = [sorted((x, y, cubes // (x * y))) for x in divisors(cubes) for y in divisors(cubes // x)]
    roundest = min(stacks, key=lambda edges: (edges[2], -edges[0]))
    return tuple(_CUBE_EDGE * edge for edge in roundest) if roundest[2] <= _MOST_CUBES_IN_A_ROW else None


def no_such_slice(cluster: Cluster) -> str | None:
    """A sentence for a cluster of TPUs that cannot be rented, with the nearest sizes that can."""
    chip = chip_of(cluster)
    chips = cluster.chips // slice_count(cluster)
    if chip.name not in _SMALL_SHAPES or slice_shape(chip, chips):
        return None
    smaller, larger = range(min(chips, chip.scale_up_domain), 0, -1), range(chips, chip.scale_up_domain + 1)
    nearest = [next((size for size in sizes if slice_shape(chip, size)), None) for sizes in (smaller, larger)]
    sizes = " or ".join(f"{size:,}" for size in nearest if size)
    return f"No slice of {chip.name} has {chips:,} chips. The nearest real slices have {sizes}."


def lies_on_torus(chip: Hardware, mesh: Sequence[int]) -> bool:
    """Whether each axis of one slice's mesh of devices, outermost first, gets whole axes of the torus.

    Otherwise JAX builds the mesh only if it may split an axis, whose parts then share links and are no rings.
    This is the order in which jax/_src/mesh_utils.py deals the axes out.
    """
    devices = devices_per_chip(chip)
    shape = slice_shape(chip, prod(mesh) // devices)
    if shape is None:
        return False
    free = [devices, *shape]
    for size in reversed(mesh):
        groups = (group for count in range(len(free), -1, -1) for group in combinations(free, count))
        taken = next((group for group in groups if prod(group) == size), None)
        if taken is None:
            return False
        for length in taken:
            free.remove(length)
    return True
