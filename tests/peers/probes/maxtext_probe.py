"""MaxText parses each export, and JAX builds its mesh on the slice. The arguments are export folders.

The first line that it prints holds MaxText's own tables.
"""

import contextlib
import json
import os
import runpy
import sys
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "src/meshplan/trainers/maxtext/rehearsal_script.py"))
os.environ.update(SCRIPT["OFFLINE"], TPU_ACCELERATOR_TYPE="v5p-8")

with contextlib.redirect_stdout(sys.stderr):
    from maxtext.configs import pyconfig
    from maxtext.trainers.pre_train.train_compile import get_topology_mesh
    from maxtext.utils.accelerator_to_spec_map import UserFacingNameToSystemCharacteristics


def tables():
    slices = UserFacingNameToSystemCharacteristics.items()
    return {
        "base.yml": (Path(pyconfig.__file__).parent / "base.yml").read_text(),
        "slices": {name: each.topology_name for name, each in slices if each.platform == "tpu"},
    }


def understood(folder):
    _, arguments = SCRIPT["launch_of"](folder, str(folder / "output"))
    topology, slices, cores = SCRIPT["slice_of"](folder)
    config = pyconfig.initialize(["train", *arguments, *SCRIPT["compile_arguments"](topology, slices)])
    mesh = get_topology_mesh(config).shape
    pp, shard = mesh["stage"], mesh["fsdp"] * mesh["expert"]
    microbatches = config.num_pipeline_microbatches if pp > 1 else 1
    return {
        "dp": mesh["data"] * shard // cores,
        "tp": mesh["tensor"],
        "cp": mesh["context"],
        "pp": pp,
        "ep": mesh["expert"],
        "vpp": config.num_pipeline_repeats if pp > 1 else 1,
        "shard": shard // cores,
        "micro_batch": config.micro_batch_size_to_train_on * cores / (mesh["data"] * shard * microbatches),
        "global_batch": config.global_batch_size_to_train_on,
        "seq_len": config.max_target_length,
        "precision": "fp8" if config.quantization else {"bfloat16": "bf16"}[config.dtype.name],
        "widths": [config.emb_dim, config.num_query_heads, config.vocab_size, config.num_experts],
    }


def answer(folder):
    try:
        with contextlib.redirect_stdout(sys.stderr):
            return understood(folder)
    except Exception as error:
        return {"refused": repr(error)}


print(json.dumps(tables()))
for name in sys.argv[1:]:
    print(json.dumps(answer(Path(name))))
