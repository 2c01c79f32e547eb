"""Run an exported launch.sh in a real shell, with stand-ins that record how the launcher was called."""

import os
import subprocess
from dataclasses import dataclass

_STAND_INS = r"""
record() { printf '%s\0' "$@"; printf '\0'; env -0; }
torchrun() { record "$@"; }
accelerate() { record "$@"; }
python3() { record "$@"; }
source "$0"
"""


@dataclass
class Started:
    arguments: list[str]
    environment: dict[str, str]


def run_launch(script, **environment):
    given = {"PATH": os.environ["PATH"], "MASTER_ADDR": "127.0.0.1", **environment}
    done = subprocess.run(
        ["bash", "-c", _STAND_INS, script], cwd=script.parent, env=given, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    arguments, _, variables = done.stdout.partition("\0\0")
    return Started(arguments.split("\0"), dict(pair.split("=", 1) for pair in variables.split("\0") if pair))
