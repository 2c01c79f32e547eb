"""Regenerate the constants file from the published runs: python -m meshplan.evidence.refit"""

import json
from dataclasses import asdict

from meshplan.catalog.constants import CONSTANTS_FILE, constants_file
from meshplan.evidence.fit import Fitter
from meshplan.evidence.interval import Evidence
from meshplan.evidence.published import published_runs
from meshplan.evidence.validate import left_out
from meshplan.files import write_text


def _rounded(value: float) -> float:
    return float(f"{value:.4g}")


def refit() -> str:
    """The file's new text. It depends on the priors and the runs, and not on the values that it replaces."""
    runs = published_runs()
    values, (_, widths) = Fitter.of(runs).fit(), left_out()
    declared = constants_file()["constants"]
    lines = [
        f"  {json.dumps(name)}: {json.dumps(each | {'value': _rounded(values[name])})}"
        for name, each in declared.items()
    ]
    rest = {
        "interval": {kind: _rounded(width) for kind, width in widths.items()},
        "evidence": asdict(Evidence.of(runs)),
    }
    tail = "".join(f',\n "{key}": {json.dumps(value)}' for key, value in rest.items())
    return '{\n "version": 1,\n "constants": {\n' + ",\n".join(lines) + "\n }" + tail + "\n}\n"


if __name__ == "__main__":
    write_text(CONSTANTS_FILE, refit(), force=True)
    print(f"Wrote {CONSTANTS_FILE}.")
