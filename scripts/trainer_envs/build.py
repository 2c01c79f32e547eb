"""Build the environments in which the real trainers check our exports. Finished ones are kept.

They go to $MESHPLAN_TRAINER_ENVS, by default ~/.cache/meshplan/trainers, and take about 3 GB.
"""

import hashlib
import os
import shutil
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

HERE = Path(__file__).resolve().parent
ROOT = Path(os.environ.get("MESHPLAN_TRAINER_ENVS") or Path.home() / ".cache" / "meshplan" / "trainers")
TORCH, DEEPSPEED = "torch==2.13.0", "deepspeed==0.19.8"


def run(*command: object, **environment: str) -> None:
    done = subprocess.run(
        list(map(str, command)), env=os.environ | environment, capture_output=True, text=True
    )
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout[-2000:]}{done.stderr[-4000:]}")


def install(folder: Path, *arguments: object, **environment: str) -> None:
    run(folder / "bin" / "python", "-m", "pip", "install", "--no-compile", *arguments, **environment)


def build_torch(folder: Path) -> None:
    run(sys.executable, "-m", "venv", folder)
    install(folder, TORCH)
    # Megatron asks for Python 3.12 only for typing.override, which the probe supplies.
    install(folder, "--no-deps", "--ignore-requires-python", "-r", HERE / "torch.txt")
    install(folder, "--no-deps", "--no-build-isolation", DEEPSPEED, DS_BUILD_OPS="0", DS_ACCELERATOR="cpu")


def build_jax(folder: Path) -> None:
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
    install(folder, "--no-deps", "-r", HERE / "jax.txt")


def ensure(name: str, build: Callable[[Path], None]) -> None:
    folder, recipe = (
        ROOT / f"meshplan-{name}",
        Path(__file__).read_bytes() + (HERE / f"{name}.txt").read_bytes(),
    )
    stamp, digest = folder / "recipe.sha256", hashlib.sha256(recipe).hexdigest()
    if not (stamp.is_file() and stamp.read_text() == digest):
        print(f"Building {folder}", file=sys.stderr)
        shutil.rmtree(folder, ignore_errors=True)
        ROOT.mkdir(parents=True, exist_ok=True)
        build(folder)
        stamp.write_text(digest)


if __name__ == "__main__":
    with ThreadPoolExecutor() as pool:
        list(pool.map(ensure, ("torch", "jax"), (build_torch, build_jax)))
