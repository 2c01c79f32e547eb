"""The diagnosis of a run, from a log or an out-of-memory message that was given to the page."""

from dataclasses import dataclass

from meshplan.charts.diagnosis import CERTAINTY_KEY, steps_figure, suspect_heading
from meshplan.charts.theme import Figure
from meshplan.diagnosis.diagnose import diagnose
from meshplan.handoff.launch import Launch
from meshplan.readers.stream import Text
from meshplan.spec.job import Job
from meshplan.web.labels import for_page_with_options
from meshplan.web.launch import LaunchQuestion, read
from meshplan.web.uploads import Upload

_MORE_EVIDENCE = "`meshplan diagnose` also reads nccl-tests (--nccl) and profiler traces (--trace)."
_NO_JOB = "Drop the run's launch file or job too, to compare it with what it should take."


class RunQuestion(LaunchQuestion):
    """What ran is the launch file, or else a job that was opened. A plan from a search is not."""

    log: Upload
    job: Job | None = None


@dataclass(frozen=True)
class Diagnosed:
    caption: str
    summary: str
    suspects: list[tuple[str, str, str, str]]  # heading, evidence, test and fix; likeliest first
    notes: list[str]
    figure: Figure | None


def diagnosis(asked: RunQuestion) -> Diagnosed:
    ran = read(asked, asked.launch)[0] if asked.launch else asked.job
    found = diagnose(ran, logs=[Text(asked.log.name, asked.log.data)], profile=asked.profile if ran else None)
    said_by_check = ran.notes if isinstance(ran, Launch) else ()
    notes = [note for note in found.notes if note not in said_by_check] if ran else [_NO_JOB]
    suspects = [
        (suspect_heading(each), each.evidence, each.test, for_page_with_options(each.fix))
        for each in found.suspects
    ]
    if suspects:
        notes += [CERTAINTY_KEY, _MORE_EVIDENCE]
    return Diagnosed(
        caption=f"{asked.log.name}: {found.verdict}" if found.verdict != "unknown" else asked.log.name,
        summary=found.summary,
        suspects=suspects,
        notes=[for_page_with_options(note) for note in notes],
        figure=steps_figure(found) if len(found.steps) > 1 else None,
    )
