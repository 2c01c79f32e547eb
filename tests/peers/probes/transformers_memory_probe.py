"""Rehearse several exports after one import: python transformers_memory_probe.py EXPORT...

Each gets a witness.json with its peak and its trained parameters.
"""

import json
import os
import sys
import traceback
from pathlib import Path

sys.path.append(str(Path(__file__).parents[3] / "src/meshplan/trainers/transformers/on_cpu"))

import deepspeed.comm.torch  # noqa: F401
import hollow_steps
import peft  # noqa: F401


def witness(export, meter=None):
    log = os.open(export / "witness.log", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
    os.dup2(log, 1)
    os.dup2(log, 2)
    try:
        return hollow_steps.rehearse(export, print, meter)
    except BaseException as error:
        traceback.print_exc()
        return {"refused": f"{type(error).__name__}: {error}"[:600]}


def in_turn(folders, witness=witness):
    for export in map(Path, folders):
        if os.fork() == 0:
            (export / "witness.json").write_text(json.dumps(witness(export)))
            sys.stdout.flush()
            os._exit(0)
        os.wait()


if __name__ == "__main__":
    in_turn(sys.argv[1:])
