"""How `check` reads real launch files: python benchmarks/launch_files.py [FOLDER with index.jsonl]."""

import sys
import time
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from launch_samples import checked, grade, samples_in  # noqa: E402


def main() -> None:
    folder = Path(sys.argv[1]).resolve() if sys.argv[1:] else ROOT.parent / "shared" / "launch-files"
    grades, undecided, advised = Counter(), 0, 0
    for sample in samples_in(folder):
        start = time.process_time()
        status, result = checked(folder, sample)
        outcome, why = grade(sample, status, result)
        grades[outcome] += 1
        undecided += not status and bool(result["undecided_by"])
        advised += not status and bool(result["better"])
        print(f"{outcome:8} {time.process_time() - start:4.2f} CPU s  {sample['file'][-56:]:56} {why[:100]}")
    print(", ".join(f"{count} {outcome}" for outcome, count in grades.most_common()))
    print(f"Of those read, {undecided} get no verdict and {advised} get advice.")


if __name__ == "__main__":
    main()
