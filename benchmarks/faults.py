"""Hits and false alarms on real runs with injected faults: python benchmarks/faults.py [SEEDS FIRST]."""

import sys
import tempfile
from collections import Counter
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "tests"))

from diagnosis.injected import FAULTS, Trial, diagnosed


def main(seeds: int, first: int) -> None:
    right, alone = Counter(), Counter()
    trials = [Trial.drawn(fault, seed) for seed in range(first, first + seeds) for fault in (None, *FAULTS)]
    for chips in sorted({trial.job.cluster.chips for trial in trials}):
        together = [trial for trial in trials if trial.job.cluster.chips == chips]
        with tempfile.TemporaryDirectory() as folder:
            results = diagnosed(together, Path(folder))
        for trial, result in zip(together, results, strict=True):
            causes = [each.cause for each in result.suspects]
            hit = causes[:1] == [trial.fault] if trial.fault else not causes
            if hit and trial.fault == "slow-rank":
                hit = result.suspects[0].evidence.startswith(f"Rank {trial.rank} ")
            right[trial.fault] += hit
            alone[trial.fault] += hit and len(causes) == 1
            if not hit or len(causes) > 1:
                print(f"{trial}\n{result!r}", flush=True)
    for fault in FAULTS:
        print(f"{fault:16} named first in {right[fault]} of {seeds}, and alone in {alone[fault]}")
    print(f"{'clean runs':16} false alarms in {seeds - right[None]} of {seeds}")


if __name__ == "__main__":
    main(*(int(each) for each in [*sys.argv[1:], *["7", "100"][len(sys.argv) - 1 :]]))
