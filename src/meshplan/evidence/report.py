"""The page of scores that the docs refer to. `make refit` writes it."""

from collections.abc import Sequence

import numpy as np

from meshplan.catalog.constants import constants
from meshplan.evidence.fit import Fitter, lone_constants
from meshplan.evidence.left_out import FINETUNING
from meshplan.evidence.observed import Observed
from meshplan.evidence.published import published_runs
from meshplan.evidence.scores import Errors, Scores, weighted_quantile

FIRST_RUNS = 771  # those of the 43 sources that the first release was scored on


def first_sources() -> dict[str, float]:
    """The median error in time of the FIRST_RUNS, leaving out one source at a time. Sources weigh alike."""
    runs, fitter = published_runs()[:FIRST_RUNS], Fitter.of(published_runs())
    observed, errors = Observed.of(runs), np.empty(len(runs))
    for source in set(observed.sources.tolist()):
        own = observed.sources == source
        errors[own] = np.abs(np.expm1(observed.time_errors(fitter.fit([source], kinds=["time"]))))[own]
    kinds = {"dense": ~observed.moe & np.isfinite(errors), "moe": observed.moe & np.isfinite(errors)}
    return {
        kind: weighted_quantile(errors[rows], observed.sources[rows], 0.5) for kind, rows in kinds.items()
    }


def _table(header: Sequence[str], *rows: Sequence[object]) -> str:
    return "\n".join(f"| {' | '.join(map(str, row))} |" for row in (header, ["---"] * len(header), *rows))


def _error_row(name: str, errors: Errors | None, *, with_projects: bool = True) -> list[object]:
    assert errors is not None
    return [
        name,
        f"{errors.runs:,}",
        *([errors.projects] if with_projects else []),
        f"{errors.median:.1%}",
        f"{errors.p90:.1%}",
        f"{errors.bias:+.1%}",
    ]


def _calls(scores: Scores) -> list[str]:
    fits = scores.fits
    assert fits is not None
    return [
        f"{fits.right:.1%} of {fits.runs:,}",
        f"{fits.safe_right:.1%}",
        f"{fits.ran_out_called_safe} of {fits.ran_out}",
        f"{fits.false_oom} of {fits.runs - fits.ran_out:,}",
        f"{fits.tight:.0%}",
        f"{scores.coverage:.0%}",
        f"{scores.memory_coverage:.0%}",
        f"{np.median(list(scores.regret.values())):.1%}",
    ]


_CALLS = (
    "Fits or not, called right",
    'The verdict "fits" held',
    'Ran out of memory, and called "fits"',
    "Finished, and called out of memory",
    'Called "tight"',
    "Covered by the 80% interval of time",
    "Covered by the 80% interval of memory",
    "Median regret of the top pick",
)
_HEADER = ("", "Runs", "Projects", "Median error", "90th percentile", "Bias")


def report(scores: Scores) -> str:
    finetuning, first = scores.apart[FINETUNING], first_sources()
    others = [
        _error_row(f"{what}: {title}", getattr(part, key))
        for title, part in scores.apart.items()
        for what, key in (("Step time", "step_time"), ("Peak memory", "memory"))
    ]
    by_project = [
        [
            *_error_row(name, errors, with_projects=False),
            f"{sized.median:.1%}" if (sized := part.memory_by_project.get(name)) else "",
        ]
        for part in (scores, finetuning)
        for name, errors in sorted(part.by_project.items(), key=lambda pair: pair[1].median)
    ]
    fitted = sum(bool(each.spread) for each in constants().values())
    lone = lone_constants(published_runs())
    paragraphs = [
        "# Scores",
        "`make refit` writes this page. [Accuracy](accuracy.md) explains the method. Each "
        "project is predicted by a fit"
        "\nthat never saw it, and all projects weigh the same.",
        _table(
            _HEADER,
            _error_row("**Step time: pre-training**", scores.step_time),
            _error_row("of dense models", scores.by_kind["dense"]),
            _error_row("of mixtures of experts", scores.by_kind["moe"]),
            _error_row("**Peak memory: pre-training**", scores.memory),
            *others,
        ),
        _table(
            ("", "Pre-training", "Fine-tuning"), *zip(_CALLS, _calls(scores), _calls(finetuning), strict=True)
        ),
        "On the first 43 sources, with one source left out at a time, the median "
        f"error in time is\n{first['dense']:.1%} for dense models and {first['moe']:.1%} for "
        "mixtures of experts.",
        "## By project",
        "Pre-training comes first, and then fine-tuning.",
        _table(("Project", "Timed runs", "Median error", "90th percentile", "Bias", "Memory"), *by_project),
        "## Constants that rest on one project",
        f"{fitted} of the {len(constants())} constants are fitted. These move the runs of one "
        "project only, so they are little\nmore than their priors when that project is left out:",
        _table(("Constant", "Project"), *((f"`{name}`", project) for name, project in lone.items())),
    ]
    return "\n\n".join(paragraphs) + "\n"
