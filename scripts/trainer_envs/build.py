"""Build the environments in which the real trainers check our exports. Finished ones are kept.

They go to $MESHPLAN_TRAINER_ENVS, by default ~/.cache/meshplan/trainers, and take about 6 GB. Name
torch, transformers or jax as an argument to build only that one. Two more are built only when named:
torchtitan, for benchmarks/torchtitan.py, and libtpu, the jax environment plus XLA's TPU compiler.
"""

import hashlib
import inspect
import os
import runpy
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path(os.environ.get("MESHPLAN_TRAINER_ENVS") or Path.home() / ".cache" / "meshplan" / "trainers")


def run(*command: object, **environment: str) -> None:
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")


def install(folder: Path, *arguments: object, **environment: str) -> None:
    run(folder / "bin" / "python", "-m", "pip", "install", "--no-compile", *arguments, **environment)


def build_on_torch(folder: Path, packages: Path) -> None:
    run(sys.executable, "-m", "venv", folder)
    install(folder, "torch==2.13.0")
    # Megatron asks for Python 3.12 only for typing.override, which the probe supplies.
    install(folder, "--no-deps", "--ignore-requires-python", "-r", packages)
    on_cpu = {"DS_BUILD_OPS": "0", "DS_ACCELERATOR": "cpu"}
    install(folder, "--no-deps", "--no-build-isolation", "deepspeed==0.19.8", **on_cpu)


def create_python_3_12(folder: Path) -> None:
    if shutil.which("micromamba"):
        run(
            "micromamba",
            "create",
            "--yes",
            "--prefix",
            folder,
            "--channel",
            "conda-forge",
            "python=3.12",
            "pip",
        )
    elif python := shutil.which("python3.12"):
        run(python, "-m", "venv", folder)
    else:
        sys.exit("MaxText needs Python 3.12. Put python3.12 or micromamba on PATH.")


def build_jax(folder: Path, packages: Path) -> None:
    """Leave out libtpu, which runs only on x86-64 Linux and which not every package index serves."""
    create_python_3_12(folder)
    pins = [line for line in packages.read_text().splitlines() if not line.startswith(("#", "libtpu=="))]
    install(folder, "--no-deps", *pins)


def build_libtpu(folder: Path, packages: Path) -> None:
    create_python_3_12(folder)
    install(folder, "--no-deps", "-r", packages)


def build_torchtitan(folder: Path, packages: Path) -> None:
    """Install what `meshplan rehearse --with-trainer` tells a user to, which includes a newer torch."""
    run(sys.executable, "-m", "venv", folder)
    install(folder, *runpy.run_path(str(packages))["REQUIREMENTS"])


FOR_TESTS = {"torch": build_on_torch, "transformers": build_on_torch, "jax": build_jax}
BUILDERS = FOR_TESTS | {"torchtitan": build_torchtitan, "libtpu": build_libtpu}
PACKAGES = {name: HERE / f"{name}.txt" for name in FOR_TESTS} | {
    "torchtitan": HERE.parents[1] / "src" / "meshplan" / "trainers" / "torchtitan" / "rehearsal.py",
    "libtpu": HERE / "jax.txt",
}


def digest_of(name: str) -> str:
    """Of this environment's own steps and list of packages, so that a change rebuilds no other."""
    steps = inspect.getsource(BUILDERS[name]).encode()
    return hashlib.sha256(steps + PACKAGES[name].read_bytes()).hexdigest()


def ensure(name: str) -> None:
    folder = ROOT / f"meshplan-{name}"
    stamp, digest = folder / "built.sha256", digest_of(name)
    if not (stamp.is_file() and stamp.read_text() == digest):
        print(f"Building {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        ROOT.mkdir(parents=True, exist_ok=True)
        BUILDERS[name](folder, PACKAGES[name])
        stamp.write_text(digest)


if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(BUILDERS):
        sys.exit(f"There is no environment {min(unknown)}. Name {' or '.join(BUILDERS)}.")
    with ThreadPoolExecutor() as pool:
        list(pool.map(ensure, sys.argv[1:] or FOR_TESTS))
