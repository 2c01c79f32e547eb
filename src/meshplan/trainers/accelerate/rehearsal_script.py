"""Rehearse an export with the script of transformers: python -P rehearsal_script.py EXPORT_DIR"""

import runpy
from pathlib import Path

if __name__ == "__main__":
    runpy.run_path(
        str(Path(__file__).parents[1] / "transformers" / "rehearsal_script.py"), run_name="__main__"
    )
