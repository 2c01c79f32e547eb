"""Results as a notebook shows them: plain tables, which take the notebook's own style."""

from collections.abc import Iterable

from meshplan.budget.result import Budget
from meshplan.charts import budget, laws, plan
from meshplan.charts.key import key_of
from meshplan.charts.page import Fact, Key, Part, Table, fragment
from meshplan.cost.calendar import TrainingRun
from meshplan.diagnosis.result import Diagnosis
from meshplan.estimator.result import BREAKDOWN_LABELS, Estimate
from meshplan.formatting import Result, seconds
from meshplan.laws.result import Fit
from meshplan.roofline.analysis import Roofline
from meshplan.search.request import Plan, Ranking


def _facts(facts: Iterable[Fact]) -> Table:
    return Table((), [(fact.label, fact.value, fact.detail) for fact in facts], left=3)


def _title(chosen: Plan) -> str:
    return f"{chosen.job.model.name} on {plan.cluster_text(chosen.job)}: {plan.work_text(chosen.job)}"


def _estimate(estimate: Estimate) -> list[Part]:
    causes = [
        (BREAKDOWN_LABELS[cause], seconds(time), f"{time / estimate.step_time_s:.1%}")
        for cause, time in vars(estimate.breakdown_s).items()
        if time > 0
    ]
    return [_facts(plan.plan_facts(estimate)), Table(("Cause", "Time", "Share"), causes), *estimate.notes]


def _parts(result: Result) -> list[Part]:
    match result:
        case Ranking():
            plans = plan.shown_plans(result)
            verdict = " ".join((result.why, *result.fixes, plan.searched_text(result)))
            key = Key(key_of([each.job for each in plans]))
            return [*map(_title, plans[:1]), plan.ranking_table(plans), verdict, *result.notes, key]
        case Plan():
            return [_title(result), plan.ranking_table([result]), *_estimate(result.estimate)]
        case Estimate():
            return _estimate(result)
        case TrainingRun():
            return [_facts(plan.run_facts(result)), *result.assumptions]
        case Fit():
            skipped = (f"Left out line {row.line}: {row.reason}." for row in result.skipped)
            heading = f"{result.law.title}: {result.law.formula}"
            return [
                heading,
                laws.allocations_table(result),
                *laws.findings(result),
                *skipped,
                *result.warnings,
            ]
        case Budget():
            cluster = budget.cluster_facts(result.cluster_plan) if result.cluster_plan else []
            heading = f"{budget.headline(result)}. {result.law.title}."
            return [heading, _facts([*budget.facts(result), *cluster]), *result.warnings, *result.notes]
        case Roofline():
            rows = [
                (each.title, each.timed, seconds(each.math_s), seconds(each.comms_s), seconds(each.exposed_s))
                for each in result.schemes.values()
            ]
            return [Table(("Scheme", "Timed", "Math", "Comms", "Waiting"), rows, left=2), *result.notes]
        case Diagnosis():
            found = [(each.cause, each.certainty, each.evidence, each.fix) for each in result.suspects]
            suspects = [Table(("Suspect", "Certainty", "Evidence", "Fix"), found, left=4)] if found else []
            return [result.summary, *suspects, *result.notes]
    return []


def html_of(result: Result) -> str | None:
    """None for a result that has no table, which a notebook then shows as text."""
    if not (parts := _parts(result)):
        return None
    body = fragment(parts)
    return f'<div class="tex2jax_ignore mathjax_ignore">{body}</div>'  # dollars are not mathematics
