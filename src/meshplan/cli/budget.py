"""`meshplan budget`: what to train."""

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshplan.cli import calendar_options as calendar
from meshplan.cli import options
from meshplan.cli.job_flags import ClusterFlags, WorkloadFlags, with_flag_groups
from meshplan.cli.options import given, text_option
from meshplan.cli.output import ForceFlag, JsonFlag, ReportOption, print_json, save_json, say, warn
from meshplan.cli.recipe_flags import RecipeFlags
from meshplan.cli.tables import print_facts, print_table
from meshplan.errors import InputError
from meshplan.files import check_writable, write_text

if TYPE_CHECKING:
    from meshplan.budget.result import Budget

_FILES = ("config.json", "job.json")


def _budget(flag: str, metavar: str, text: str) -> Any:
    return text_option(flag, metavar, text, "Budget")


def _model(flag: str, metavar: str, text: str) -> Any:
    return text_option(flag, metavar, text, "Model and data")


@with_flag_groups
def command(
    *,
    flops: Annotated[str | None, _budget("--flops", "FLOPS", "Training FLOPs, such as 1e23.")] = None,
    days: Annotated[str | None, _budget("--days", "DAYS", "Calendar days on --chips of --hardware.")] = None,
    money: Annotated[str | None, _budget("--money", "DOLLARS", "Money for chip-hours, such as 2M.")] = None,
    target_loss: Annotated[str | None, _budget("--target-loss", "LOSS", "The loss to reach.")] = None,
    law: Annotated[
        str | None, _model("--law", "NAME", "A file from `meshplan fit`, or a name. Default: besiroglu.")
    ] = None,
    inference_tokens: Annotated[
        str | None, _model("--inference-tokens", "TOKENS", "Tokens that the model will serve in its life.")
    ] = None,
    unique_tokens: Annotated[
        str | None, _model("--unique-tokens", "TOKENS", "Size of the data set, if it may repeat.")
    ] = None,
    max_params: Annotated[str | None, _model("--max-params", "N", "A cap on total parameters.")] = None,
    moe: Annotated[bool, _model("--moe", "", "A mixture of experts, not a dense model.")] = False,
    experts: Annotated[str | None, _model("--experts", "N", "Experts in a layer. Default: 64.")] = None,
    top_k: Annotated[str | None, _model("--top-k", "N", "Experts for each token. Default: 8.")] = None,
    vocab: Annotated[str | None, _model("--vocab", "N", "Vocabulary size. Default: 131,072.")] = None,
    hardware: options.HardwareOption = None,
    chips: options.ChipsOption = None,
    cluster: ClusterFlags,
    profile: options.ProfileOption = None,
    work: WorkloadFlags,
    trainer: options.TrainersOption = None,
    recipe: RecipeFlags,
    price: calendar.PriceOption = None,
    mtbf_hours: calendar.MtbfOption = None,
    restart_minutes: calendar.RestartOption = None,
    checkpoint_seconds: calendar.CheckpointOption = None,
    checkpoint_every_minutes: calendar.CheckpointEveryOption = None,
    output: Annotated[
        Path | None, typer.Option("-o", "--output", metavar="DIR", help="Write config.json and job.json.")
    ] = None,
    report: ReportOption = None,
    force: ForceFlag = False,
    as_json: JsonFlag = False,
) -> None:
    """Decide what to train with FLOPs, a cluster, money or a target loss."""
    from meshplan.budget.decide import decide
    from meshplan.budget.request import BudgetRequest
    from meshplan.readers.hardware import load_hardware
    from meshplan.readers.laws import load_law

    if (experts or top_k) and not moe:
        raise InputError("--experts and --top-k apply only to a mixture of experts. Add --moe.")
    sequences = None
    if work.batch is not None or work.batch_tokens is not None:
        length = work.seq_len or str(BudgetRequest.model_fields["seq_len"].default)
        sequences = options.workload_of(length, work.batch, work.batch_tokens, work.precision).global_batch
    request = BudgetRequest.parse(
        given(
            flops=flops,
            days=days,
            money=money and money.strip().removeprefix("$"),
            target_loss=target_loss,
            law=law and load_law(law),
            inference_tokens=inference_tokens,
            unique_tokens=unique_tokens,
            max_params=max_params,
            moe=moe,
            experts=experts,
            top_k=top_k,
            vocab=vocab,
            hardware=None if hardware is None else load_hardware(hardware),
            chips=None if chips is None else options.count_of("--chips", chips),
            cluster=cluster.keys(),
            seq_len=work.seq_len,
            batch=sequences,
            precision=work.precision,
            document_len=work.document_len,
            recipe=recipe.keys(),
            trainers=options.items_of(trainer),
            price=calendar.price_from(price),
            reliability=calendar.reliability_from(
                mtbf_hours, restart_minutes, checkpoint_seconds, checkpoint_every_minutes
            ),
        )
    )
    if (output or profile) and not request.on_hardware:
        flag = "output" if output else "profile"
        raise InputError(f"--{flag} applies only to a run on hardware. Add --hardware and --chips.")
    paths = [output / name for name in _FILES] if output else []
    written = [*paths, *([report] if report else [])]
    check_writable(written, force=force)

    budget = decide(request, options.profile_of(profile))
    if output and (plan := budget.cluster_plan):
        for path, data in zip(paths, (plan.config, plan.job.to_dict()), strict=True):
            save_json(path, data, force=force)
    if report:
        from meshplan.charts.budget import budget_report

        write_text(report, budget_report(budget), force=force)
    if as_json:
        print_json(budget)
    else:
        _show(budget, saved=bool(output))
    for message in (*budget.warnings, *(f"Wrote {path}." for path in written)):
        warn(message)


def _show(budget: "Budget", *, saved: bool) -> None:
    from meshplan.charts import budget as view

    say(view.headline(budget), style="bold")
    say(f"{budget.law.title}: {budget.law.formula}\n")
    print_facts(view.facts(budget))
    notes = list(budget.notes)
    if plan := budget.cluster_plan:
        print_facts(view.cluster_facts(plan))
        print_table(view.candidates_table(plan), "Shapes tried (* chosen)")
        notes += [] if saved else ["Add -o DIR to write the model's config.json and its job.json."]
    else:
        print_table(view.laws_table(budget), view.laws_caption(budget))
        print_table(view.smaller_table(budget), "Smaller, for longer")
        print_table(view.known_table(budget), "Beside known models")
    say(*notes, style="dim")
