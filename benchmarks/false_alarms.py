"""The verdicts of `diagnose` on published runs, taken to be healthy: python benchmarks/false_alarms.py."""

from collections import Counter

from meshplan.diagnosis.verdict import verdict_of
from meshplan.estimator.estimate import estimate_jobs
from meshplan.evidence.published import published_runs


def main() -> None:
    runs = [run for run in published_runs() if run.measured and run.measured.step_time_s]
    verdicts = Counter(map(verdict_of, estimate_jobs(runs), [run.measured.step_time_s for run in runs]))
    for verdict, count in verdicts.most_common():
        print(f"{verdict:22} {count:5,} of {len(runs):,} ({count / len(runs):.1%})")


if __name__ == "__main__":
    main()
