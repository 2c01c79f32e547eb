"""Run a MaxText script without libtpu. The arguments are the script and its own arguments.

libtpu lists the chips of a slice and compiles for them. Here the list comes from the slice's shape in
MaxText's table. JAX places the mesh on those chips by its rules for TPUs, and each chip is then swapped
for a CPU device. So a step is compiled for the CPU, which says nothing of a TPU's memory or kernels.
"""

import contextlib
import os
import runpy
import sys
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from types import SimpleNamespace

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "src/meshplan/trainers/maxtext/rehearsal_script.py"))
os.environ.update(SCRIPT["OFFLINE"])

with contextlib.redirect_stdout(sys.stderr):
    import jax
    import numpy as np
    from maxtext.trainers.pre_train import train_compile
    from maxtext.utils import maxtext_utils

MOST_DEVICES = 256
# For each generation in MaxText's table: JAX's name for its chip, and the devices on one.
CHIPS = {
    "v4": ("TPU v4", 1),
    "v5e": ("TPU v5 lite", 1),
    "v5": ("TPU v5", 1),
    "v6e": ("TPU v6 lite", 1),
    "tpu7x": ("TPU7x", 2),
}
place_mesh = maxtext_utils.create_device_mesh


@dataclass(frozen=True)
class Device:
    id: int
    device_kind: str
    slice_index: int
    coords: tuple
    core_on_chip: int
    platform: str = "tpu"


def describe_slices(topology_name, num_slices, **_):
    generation, _, shape = topology_name.partition(":")
    kind, cores = CHIPS[generation]
    sides = [*map(int, shape.split("x")), 1][:3]
    places = product(range(num_slices), product(*map(range, sides)), range(cores))
    return SimpleNamespace(devices=[Device(index, kind, *place) for index, place in enumerate(places)])


def place_mesh_on_cpus(config, devices):
    cpus = jax.devices()
    return np.vectorize(lambda device: cpus[device.id], otypes=[object])(place_mesh(config, devices))


jax.config.update("jax_num_cpu_devices", MOST_DEVICES)
train_compile.get_topology_desc = describe_slices
maxtext_utils.create_device_mesh = place_mesh_on_cpus
del sys.argv[0]
runpy.run_path(sys.argv[0], run_name="__main__")
