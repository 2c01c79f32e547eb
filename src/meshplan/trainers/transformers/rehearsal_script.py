"""Take two steps of an export with TRL's trainer, as one rank without arithmetic, and report the peak.

It runs in the trainer's Python, so it imports nothing of meshplan: python -P rehearsal_script.py EXPORT_DIR
"""

import json
import sys
from importlib import import_module
from pathlib import Path


def report(message: dict[str, object]) -> None:
    print(f"\n{json.dumps(message)}", flush=True)


if __name__ == "__main__":
    sys.path.append(str(Path(__file__).with_name("on_cpu")))
    report({"progress": "importing transformers and TRL"})
    rehearse = import_module("hollow_steps").rehearse
    try:
        report(rehearse(Path(sys.argv[1]).resolve(), lambda words: report({"progress": words})))
    except ValueError as error:  # how transformers, TRL, PEFT and Accelerate refuse their arguments
        report({"refused": " ".join(str(error).split())[:600]})
