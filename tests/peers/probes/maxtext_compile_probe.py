"""Compile exports for their TPU slices, and print a JSON line for each.

The arguments are DEPTH FOLDER..., where DEPTH is how far to go:
  model    build the mesh and the model, and count its parameters
  buffers  also let XLA place every buffer, which takes seconds and settles the memory
  code     also generate the machine code, which takes minutes
"""

import contextlib
import json
import os
import re
import runpy
import sys
import threading
import time
from pathlib import Path

SCRIPT = runpy.run_path(str(Path(__file__).parents[3] / "src/meshplan/trainers/maxtext/rehearsal_script.py"))
os.environ.update(SCRIPT["OFFLINE"])

with contextlib.redirect_stdout(sys.stderr):
    import jax
    from maxtext.trainers.pre_train import train_compile


def finish(folder, answer):
    (folder / "answer.json").write_text(json.dumps(answer))
    os._exit(0)


def buffer_bytes(folder):
    """All of one device's memory that XLA has assigned, once it has written that down."""
    for report in folder.glob("dump/*memory-usage-report.txt"):
        if found := re.search(r"Total bytes: (\d+) ", report.read_text()):
            return int(found[1])
    return None


def stop_at_buffers(folder, answer):
    while not (buffer_bytes(folder) and any(folder.glob("dump/*after_buffer_assignment.txt"))):
        time.sleep(0.1)
    finish(folder, answer | {"buffer_bytes": buffer_bytes(folder)})


def answer_for(folder, depth):
    os.environ["XLA_FLAGS"] = f"--xla_dump_to={folder / 'dump'} --xla_dump_hlo_module_re=jit_train_step"
    answer, compile_step = {}, train_compile.jit_and_compile

    def count_and_compile(step, inputs, *rest):
        from flax import nnx

        weights = jax.tree.leaves(nnx.filter_state(inputs[0]["model"], nnx.Param))
        answer["params"] = sum(weight.size for weight in weights)
        if depth == "model":
            finish(folder, answer)
        if depth == "buffers":
            threading.Thread(target=stop_at_buffers, args=(folder, answer), daemon=True).start()
        return compile_step(step, inputs, *rest)

    train_compile.jit_and_compile = count_and_compile
    result = SCRIPT["rehearse"](folder, str(folder / "output"))
    finish(folder, answer | result | {"buffer_bytes": buffer_bytes(folder)})


def main(depth, *folders):
    for folder in map(Path, folders):
        if os.fork() == 0:  # libtpu reads its flags once, and the imports take longer than most answers
            log = os.open(folder / "log.txt", os.O_WRONLY | os.O_CREAT | os.O_TRUNC)
            os.dup2(log, 1), os.dup2(log, 2)
            answer_for(folder.resolve(), depth)
        usage = os.wait3(0)[2]
        answer = {"refused": "The compiler crashed: " + (folder / "log.txt").read_text()[-600:]}
        with contextlib.suppress(FileNotFoundError):
            answer = json.loads((folder / "answer.json").read_text())
        print(json.dumps(answer | {"folder": folder.name, "cpu_s": round(usage.ru_utime, 1)}), flush=True)


main(*sys.argv[1:])
