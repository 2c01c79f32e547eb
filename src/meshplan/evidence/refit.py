"""Write the constants and the page of scores anew: python -m meshplan.evidence.refit PAGE"""

import json
import sys
from dataclasses import asdict
from pathlib import Path
from typing import Any

from meshplan.catalog.constants import CONSTANTS_FILE, constants_file
from meshplan.evidence.fit import Fitter
from meshplan.evidence.interval import Evidence
from meshplan.evidence.left_out import left_out
from meshplan.evidence.published import published_runs
from meshplan.evidence.report import report
from meshplan.files import write_text


def _rounded(values: dict[str, float]) -> dict[str, float]:
    return {name: float(f"{value:.4g}") for name, value in values.items()}


def _write(data: dict[str, Any]) -> None:
    """Write constants.json, with one line for each constant."""
    lines = ",\n".join(
        f"  {json.dumps(name)}: {json.dumps(each)}" for name, each in data["constants"].items()
    )
    rest = "".join(
        f',\n "{key}": {json.dumps(value)}'
        for key, value in data.items()
        if key not in ("version", "constants")
    )
    write_text(CONSTANTS_FILE, f'{{\n "version": 1,\n "constants": {{\n{lines}\n }}{rest}\n}}\n', force=True)


def refit(page: Path) -> None:
    """The result depends on the priors and the runs, and not on the values that it replaces."""
    runs, data = published_runs(), constants_file()
    values = _rounded(Fitter.of(runs).fit())
    for name, each in data["constants"].items():
        each["value"] = values[name]
    accuracy = left_out()
    learnt = {"interval": _rounded(accuracy.interval), "memory_odds": _rounded(asdict(accuracy.odds))}
    _write(data | learnt | {"evidence": asdict(Evidence.of(runs))})
    write_text(page, report(accuracy.scores), force=True)
    print(f"Wrote {CONSTANTS_FILE} and {page}.")


if __name__ == "__main__":
    refit(Path(sys.argv[1]))
