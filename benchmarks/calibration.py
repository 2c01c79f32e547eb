"""How much three runs of an unseen project teach: python benchmarks/calibration.py

For each project with enough runs on one chip, start from the constants that the other projects give,
calibrate on three of those runs drawn at random, and score the rest.
"""

import random
from collections import defaultdict

import numpy as np

from meshplan.evidence.calibrate import adjusted
from meshplan.evidence.fit import left_out_constants
from meshplan.evidence.interval import half_widths
from meshplan.evidence.likeness import work_traits_of
from meshplan.evidence.observed import Observed, is_doubtful, project_of
from meshplan.evidence.published import published_runs
from meshplan.evidence.scores import source_weights, weighted_quantile

DRAWS = 5


def trials(fits, size):
    clusters = defaultdict(list)
    for run in published_runs():
        if run.measured.step_time_s and not is_doubtful(run):
            clusters[project_of(run), run.cluster.hardware_name].append(run)
    for (project, hardware), runs in clusters.items():
        if len(runs) < 4:
            continue
        observed = Observed.of(runs)
        for seed in range(DRAWS):
            known = random.Random(seed).sample(range(len(runs)), size)
            given = [runs[row] for row in known]
            tuning = adjusted(fits[project], given, hardware, {})
            after = observed.time_errors(tuning.constants_for(work_traits_of(runs)))
            columns = observed.time_errors(fits[project]), after, half_widths(runs, given)
            yield from (
                (project, *row) for at, row in enumerate(zip(*columns, strict=True)) if at not in known
            )


def report(fits, size):
    projects, before, after, widths = map(np.array, zip(*trials(fits, size), strict=True))
    was, now = (weighted_quantile(np.abs(np.expm1(errors)), projects, 0.5) for errors in (before, after))
    covered = np.average(np.abs(after) <= widths, weights=source_weights(projects))
    print(
        f"{size} run(s), {len(set(projects))} projects: median error {was:.1%} before, {now:.1%} after; "
        f"the narrowed interval covers {covered:.0%}"
    )


if __name__ == "__main__":
    left_out = left_out_constants(published_runs())
    for runs_given in (1, 3):
        report(left_out, runs_given)
