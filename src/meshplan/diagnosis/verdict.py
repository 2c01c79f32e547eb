"""Whether a run is as fast as expected, in a word and in a few sentences."""

from collections.abc import Sequence

from meshplan.diagnosis.baseline import Baseline
from meshplan.diagnosis.result import Suspect, Verdict
from meshplan.diagnosis.what_if import overhead_text
from meshplan.estimator.result import Estimate
from meshplan.evidence.outliers import far_limits
from meshplan.formatting import seconds


def verdict_of(estimate: Estimate | None, measured_s: float | None) -> Verdict:
    if estimate is None or measured_s is None:
        return "unknown"
    high = estimate.step_time_range_s[1]
    far_low, far_high = far_limits(estimate.step_time_s, high)
    if measured_s > high:
        return "slow" if measured_s > far_high else "a little slow"
    return "faster than expected" if measured_s < far_low else "as expected"


def _comparison(verdict: Verdict, baseline: Baseline, measured_s: float) -> str:
    estimate = baseline.plan.estimate
    low, high = map(seconds, estimate.step_time_range_s)
    mfu = estimate.mfu * baseline.step_s / measured_s
    figures = (
        f"A step takes {seconds(measured_s)} ({mfu:.1%} MFU), against an expected {seconds(baseline.step_s)} "
        f"({estimate.mfu:.1%} MFU; 80% of such runs take {low} to {high})."
    )
    match verdict:
        case "slow":
            return f"The run is slow: {measured_s / baseline.step_s:.2f} times the expected time. {figures}"
        case "a little slow":
            return f"The run is a little slow, but so is one healthy run in ten. {figures}"
        case "faster than expected":
            doubt = "No chip can exceed its peak, so the job is not what ran. " if mfu > 1 else ""
            return (
                f"The run is faster than expected. {figures} {doubt}Check the batch, the unit of the "
                "measurement, and that the sequences are as long as the job says."
            )
    return f"The run's median step is as expected. {figures} {overhead_text(baseline.plan)}".strip()


def summary_of(
    verdict: Verdict, baseline: Baseline | None, measured_s: float | None, suspects: Sequence[Suspect]
) -> str:
    if baseline and measured_s:
        first = _comparison(verdict, baseline, measured_s)
    elif baseline:
        first = f"No step time was found to compare with the expected {seconds(baseline.step_s)}."
    else:
        first = f"A step takes {seconds(measured_s)}. " if measured_s else ""
        first += "Without the job, there is no expected time to compare with."
    if not suspects:
        return f"{first} No fault was found."
    if verdict == "as expected":
        first += " Even so, something is wrong."
    rivals = [
        each.cause
        for each in suspects
        if each.certainty == suspects[0].certainty != "shown" and each.cause != "layout"
    ]
    if len(rivals) > 1:
        names = f"{', '.join(rivals[:-1])} and {rivals[-1]}"
        return f"{first} The evidence cannot tell {names} apart, so run the test given for each."
    if suspects[0].certainty != "shown" and any(each.certainty == "possible" for each in suspects[1:]):
        return f"{first} The likeliest cause is {suspects[0].cause}, but the others are not ruled out."
    return f"{first} The likeliest cause is {suspects[0].cause}."
