"""Compile an export's training step for its real TPU slice, on a CPU, and report XLA's memory.

It runs in MaxText's Python, so it imports nothing of meshplan: python -P rehearsal_script.py EXPORT_DIR
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
from math import prod
from pathlib import Path
from typing import Any

# Without these, libtpu and Google's clients look for a cloud metadata server.
OFFLINE = {
    "TPU_SKIP_MDS_QUERY": "1",
    "NO_GCE_CHECK": "true",
    "DECOUPLE_GCLOUD": "TRUE",
    "JAX_PLATFORMS": "cpu",
    "TPU_WORKER_HOSTNAMES": "localhost",
    "TPU_LOG_DIR": "disabled",
    "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",
    "HF_HUB_OFFLINE": "1",
}
# Google's name for each generation, and what that name counts for a chip.
_SLICE_NAMES = {
    "tpu-v4": ("v4", 2),
    "tpu-v5e": ("v5e", 1),
    "tpu-v5p": ("v5p", 2),
    "tpu-v6e": ("v6e", 1),
    "tpu-v7": ("tpu7x", 2),
}
_RECORD_LAUNCH = 'python3() { printf "%s\\0" "${LIBTPU_INIT_ARGS:-}" "$@"; }; source "$0"'


def say(**message: object) -> None:
    print(json.dumps(message), file=sys.__stdout__, flush=True)


def launch_of(folder: Path, scratch: str) -> tuple[str, list[str]]:
    """The libtpu flags and the arguments that launch.sh would start MaxText with."""
    done = subprocess.run(
        ["bash", "-c", _RECORD_LAUNCH, str(folder / "launch.sh")],
        env={"PATH": os.environ.get("PATH", os.defpath), "OUTPUT_DIR": scratch},
        capture_output=True,
        text=True,
        check=True,
    )
    flags, _dash_m, _module, *arguments = done.stdout.split("\0")[:-1]
    return flags, arguments


def compiled_memory(arguments: list[str]) -> Any:
    """MaxText's own ahead-of-time compilation. It does not print the peak, so its result is caught."""
    from maxtext.trainers.pre_train import train_compile  # type: ignore[import-not-found,unused-ignore]

    results, compile_step = [], train_compile.jit_and_compile

    def compile_and_keep(*positional: Any) -> Any:
        say(progress="compiling the step with XLA, which takes a few minutes")
        results.append(compile_step(*positional))
        return results[-1]

    train_compile.jit_and_compile = compile_and_keep
    say(progress="building the mesh and the model")
    train_compile.main(["train_compile", *arguments])
    return results[-1].memory_analysis()


def reason_of(error: BaseException) -> str:
    """The first sentences. XLA follows them with pages of allocations."""
    text = re.split(r"\n\s*\n|\nTotal hbm", str(error).strip())[0]
    return " ".join(text.split())[:600] or type(error).__name__


def slice_of(folder: Path) -> tuple[str, int, int]:
    """MaxText's name for one slice, the number of slices, and the devices of a chip."""
    cluster = json.loads((folder / "job.json").read_text(encoding="utf-8"))["cluster"]
    hardware = cluster["hardware"].lower() if isinstance(cluster["hardware"], str) else None
    if hardware not in _SLICE_NAMES:
        raise ValueError(f"XLA compiles without the chips only for {', '.join(_SLICE_NAMES)}.")
    generation, counted = _SLICE_NAMES[hardware]
    across = re.findall(r"(?m)^dcn_\w+_parallelism: (\d+)$", (folder / "maxtext.yml").read_text("utf-8"))
    slices = prod(map(int, across))
    return f"{generation}-{cluster['chips'] // slices * counted}", slices, 2 if hardware == "tpu-v7" else 1


def compile_arguments(topology: str, slices: int) -> list[str]:
    alone = ["skip_jax_distributed_system=true", "log_config=false", "jax_cache_dir=''"]
    return [f"compile_topology={topology}", f"compile_topology_num_slices={slices}", *alone]


def rehearse(folder: Path, scratch: str) -> dict[str, object]:
    flags, arguments = launch_of(folder, scratch)
    try:
        topology, slices, devices = slice_of(folder)
        os.environ.update(OFFLINE, TPU_ACCELERATOR_TYPE=topology, LIBTPU_INIT_ARGS=flags)
        say(progress="importing MaxText")
        memory = compiled_memory([*arguments, *compile_arguments(topology, slices)])
    except ImportError:
        raise  # the Python is at fault, and not the job
    except Exception as error:
        if "TPU support not installed" in str(error):  # JAX raises no ImportError for it
            raise ImportError("libtpu is not installed") from error
        return {"refused": reason_of(error)}
    return {
        "peak_bytes": memory.peak_memory_in_bytes * devices,
        "basis": f"XLA's peak for one chip, in the step that it compiled for {topology}.",
    }


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary, contextlib.redirect_stdout(sys.stderr):
        say(**rehearse(Path(sys.argv[1]).resolve(), temporary))
