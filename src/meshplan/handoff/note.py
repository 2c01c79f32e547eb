"""The comment in launch.sh that holds what no option of the trainer can say.

That is the hardware, the labels, and the choice among spellings of one run. It never overrules an option.
"""

import json
import re
from contextlib import suppress
from typing import Any

from meshplan.errors import InputError
from meshplan.handoff.meaning import differences
from meshplan.readers.documents import check_version, parse_json
from meshplan.spec.job import Job

Note = dict[str, Any]

_LINE = re.compile(r"^[ \t]*# meshplan: (\{.*\})[ \t]*$", re.MULTILINE)
_HINTED = ("model", "workload", "layout", "stack", "recipe")


def note_for(job: Job, read_back: Job | None = None) -> Note:
    """Without `read_back`, the job that the options alone gave, only the cluster and the whole model."""
    cluster = {key: value for key, value in job.cluster.to_dict().items() if key != "chips"}
    if read_back is None:
        return {"version": 1, "cluster": cluster, "shape": job.model.to_dict()}
    note: Note = {"version": 1, "id": job.id, "cluster": cluster}
    for name in _HINTED:
        ours, theirs = getattr(job, name), getattr(read_back, name)
        differing = [key for key, value in ours if value != getattr(theirs, key)]
        note[name] = {key: ours.to_dict().get(key, getattr(ours, key)) for key in differing}
    return {key: value for key, value in note.items() if value not in (None, {})}


def note_line(note: Note) -> str:
    return f"# meshplan: {json.dumps(note)}"  # ASCII on one line, whatever the labels hold


def find_note(text: str) -> Note:
    found = _LINE.search(text)
    if found is None:
        return {}
    note: Note = parse_json(found[1], "the meshplan comment")
    check_version(note, "meshplan comment")
    if not all(isinstance(note.get(name, {}), dict) for name in ("cluster", "shape", *_HINTED)):
        raise InputError("the meshplan comment is damaged. Remove that line, and pass --hardware.")
    return note


def with_hints(job: Job, note: Note) -> Job:
    """Apply each part of the note that leaves the run as the options have it."""
    for name in ("id", *_HINTED):
        if name in note:
            data = job.to_dict()
            with suppress(InputError):
                hinted = Job.parse(
                    data | {name: note[name] if name == "id" else data.get(name, {}) | note[name]}
                )
                job = job if differences(job, hinted) else hinted
    return job
