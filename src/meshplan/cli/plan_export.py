"""Writing a plan's launch files."""

from collections.abc import Mapping
from pathlib import Path

from meshplan.catalog.hardware import chip_of
from meshplan.cli.output import warn
from meshplan.files import check_writable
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
    request = request.model_copy(update={"cluster": winner.cluster, "workload": winner.workload})
    trainers = trainers_for(request)[0]
    if winner.stack.framework != "maxtext":
        trainers.append(trainer_named("accelerate"))  # it runs whatever transformers can build
    able = tuple(
        each.name
        for each in trainers
        if can_build(each.name, request.model, request.workload.seq_len)
        and not each.unsupported(request.model, chip_of(winner.cluster), request.workload)
    )
    plan = fastest(request.model_copy(update={"trainers": able}), profile) if able else None
    if plan is None:
        return winner
    warn(
        f"The winner cannot be exported, as {winner.stack.framework} cannot build this model. The files are "
        f"for the best plan that can: {plan.job.stack.framework} {layout_text(plan.job)}, at "
        f"{seconds(plan.estimate.step_time_s)} a step."
    )
    return plan.job


def export_winners(
    winners: Mapping[Path, tuple[Job, PlanRequest]], profile: Profile | None, *, force: bool
) -> None:
    """Write each winner into its folder. If any cannot be written, none is."""
    exports = {folder: export_files(_launchable(*each, profile)) for folder, each in winners.items()}
    check_writable([folder / name for folder, each in exports.items() for name in each.files], force=force)
    for folder, export in exports.items():
        paths = write_export(export, folder, force=force)
        warn(f"Wrote {', '.join(map(str, paths))}. See the top of launch.sh.")
