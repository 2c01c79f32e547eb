"""Writing a plan's launch files."""

from pathlib import Path

from meshplan.catalog.hardware import chip_of
from meshplan.cli.output import warn
from meshplan.formatting import seconds
from meshplan.handoff.export import export_files, write_export
from meshplan.search.describe import layout_text
from meshplan.search.request import PlanRequest
from meshplan.search.trees import trainers_for
from meshplan.search.winner import can_build, fastest, is_exportable
from meshplan.spec.job import Job
from meshplan.spec.profile import Profile
from meshplan.trainers.registry import trainer_named


def _launchable(winner: Job, request: PlanRequest, profile: Profile | None) -> Job:
    """The winner, or else the best plan of a trainer that can build the model. The user is told of that."""
    if is_exportable(winner) or request.trainers:
        return winner
    request, seq_len = (
        request.model_copy(update={"cluster": winner.cluster, "workload": winner.workload}),
        request.workload.seq_len,
    )
    usual = [
        *trainers_for(request)[0],
        *([] if winner.stack.framework == "maxtext" else [trainer_named("accelerate")]),
    ]
    able = [
        each
        for each in usual
        if can_build(each.name, request.model, seq_len)
        and not each.unsupported(request.model, chip_of(winner.cluster), request.workload)
    ]
    if not (
        able
        and (
            plan := fastest(
                request.model_copy(update={"trainers": tuple(each.name for each in able)}), profile
            )
        )
    ):
        return winner
    warn(
        f"The winner cannot be exported, as {winner.stack.framework} cannot build this model. The "
        "files are for the "
        f"best plan that can: {plan.job.stack.framework} {layout_text(plan.job)}, at "
        f"{seconds(plan.estimate.step_time_s)} a step."
    )
    return plan.job


def export_winner(
    winner: Job, request: PlanRequest, profile: Profile | None, folder: Path, *, force: bool
) -> None:
    paths = write_export(export_files(_launchable(winner, request, profile)), folder, force=force)
    warn(f"Wrote {', '.join(map(str, paths))}. See the top of launch.sh.")
