"""Take one step of an export with torchtitan's Trainer, as one rank on fake tensors, and report the peak.

It runs in torchtitan's Python, so it imports nothing of meshplan: python -P rehearsal_script.py EXPORT_DIR
"""

import json
import os
import sys
import traceback
from importlib import import_module
from pathlib import Path


def say(**message: object) -> None:
    print(json.dumps(message), flush=True)


def is_refusal(error: Exception) -> bool:
    """Raised on purpose by torchtitan or by torch's schedules, and not by a kernel that a CPU lacks."""
    last = traceback.extract_tb(error.__traceback__)[-1]
    deliberate = (last.line or "").startswith(("raise", "assert"))
    theirs = any(
        part in last.filename for part in ("site-packages/torchtitan", "pipelining", "planned_model")
    )
    return deliberate and theirs and not isinstance(error, ImportError)


def main() -> None:
    sys.path.append(str(Path(__file__).with_name("on_cpu")))
    say(progress="importing torchtitan")
    rehearse = import_module("fake_step").rehearse
    try:
        stage = int(os.environ.get("MESHPLAN_STAGE", 0))
        say(**rehearse(Path(sys.argv[1]).resolve(), stage, lambda words: say(progress=words)))
    except Exception as error:
        if not is_refusal(error):
            raise
        say(refused=" ".join(str(error).split())[:600] or type(error).__name__)


if __name__ == "__main__":
    main()
