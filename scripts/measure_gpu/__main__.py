"""Measure a designed sample of single-GPU jobs into run rows, and score the estimates against them."""

import argparse
import os
import sys
from importlib.util import find_spec
from pathlib import Path

from meshplan.cli.main import main as meshplan
from meshplan.errors import InputError, NoAnswerError
from meshplan.files import check_writable
from meshplan.launch_files.scripts import ALLOCATOR

from .sample import DESIGNS, sample_for, tiny_sample_for

_PACKAGES = "torch", "transformers", "accelerate", "peft"
_MAX_MINUTES = 600


def _options() -> argparse.Namespace:
    parser = argparse.ArgumentParser(prog="python -m scripts.measure_gpu", description=__doc__)
    add = parser.add_argument
    add("-o", "--output", type=Path, default=Path("gpu-runs.jsonl"), help="default: %(default)s")
    add("--force", action="store_true", help="replace the output if it exists")
    add("--hardware", help="the card's name in the catalogue, if it is not recognised")
    add("--device", choices=("cuda", "cpu"), default="cuda", help="cpu tries the same code on tiny models")
    add("--minutes", type=float, default=7, help="the time for all jobs (default: %(default)s)")
    add("--jobs", type=int, default=len(DESIGNS), help="measure only the first so many of the %(default)s")
    return parser.parse_args()


def _check(options: argparse.Namespace) -> None:
    if not 0 < options.minutes <= _MAX_MINUTES:
        raise InputError(f"--minutes is {options.minutes:g}. Give more than 0, and at most {_MAX_MINUTES}.")
    if not 1 <= options.jobs <= len(DESIGNS):
        raise InputError(f"--jobs is {options.jobs}. Give 1 to {len(DESIGNS)}.")
    check_writable([options.output], force=options.force)
    if options.output.exists() and not options.output.is_file():
        raise InputError(f"{options.output} is not a plain file, and the rows must be read back. Give one.")
    if missing := [name for name in _PACKAGES if find_spec(name) is None]:
        raise InputError(f"This Python lacks {', '.join(missing)}. Run `make gpu`, which installs them.")


def _set_environment() -> None:
    """Before torch is imported. The jobs' processes inherit it."""
    # transformers would spread each microbatch over all the GPUs that it sees.
    os.environ["CUDA_VISIBLE_DEVICES"] = os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]
    os.environ["HF_HUB_OFFLINE"] = "1"
    for name, value in ALLOCATOR.items():  # as in exported launch files
        os.environ.setdefault(name, value)


def _measure_and_score(options: argparse.Namespace) -> int:
    from meshplan.engine.launch import World

    from .card import cluster_on
    from .session import measure_all

    world = World(1, options.device)
    cluster = cluster_on(world, options.hardware)
    jobs = (tiny_sample_for if options.device == "cpu" else sample_for)(cluster, options.jobs)
    print(f"Measuring on {cluster.hardware_name}, for at most {options.minutes:g} minutes.")
    rows = measure_all(jobs, world, options.output, 60 * options.minutes, force=options.force)
    if not rows:
        raise NoAnswerError("No job was measured, so nothing was written.")
    print(f"\nWrote {len(rows)} of {len(jobs)} rows to {options.output}. Before any fitting:\n", flush=True)
    return meshplan(["validate", str(options.output.absolute())]) or int(len(rows) < len(jobs))


def main() -> int:
    """Exit status: 0 every job has a row, 1 some have none, 2 bad input."""
    options = _options()
    try:
        _check(options)
        _set_environment()
        return _measure_and_score(options)
    except (InputError, NoAnswerError) as error:
        print(f"measure_gpu: {error}", file=sys.stderr)
        return 2 if isinstance(error, InputError) else 1
    except KeyboardInterrupt:
        return 130


if __name__ == "__main__":
    sys.exit(main())
