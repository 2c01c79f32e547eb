"""The `# meshplan: {...}` comment in an exported launch.sh.

It holds what the trainer's options cannot: the hardware, labels such as the model's name, and the values of
keys that do not change the run. It never overrules an option, so the user can edit the script.
"""

import json
import re
from contextlib import suppress
from typing import Any

from meshplan.errors import InputError
from meshplan.handoff.meaning import differences
from meshplan.readers.documents import check_version, parse_json
from meshplan.spec.job import Job

Comment = dict[str, Any]

_LINE = re.compile(r"^[ \t]*# meshplan: (\{.*\})[ \t]*$", re.MULTILINE)
_HINTED = ("model", "workload", "layout", "stack", "recipe")


def comment_for(job: Job, read_back: Job | None = None) -> Comment:
    """The cluster, and the keys in which `job` differs from `read_back`, which the options alone give.

    Without `read_back`, the cluster and the model's whole shape.
    """
    cluster = {key: value for key, value in job.cluster.to_dict().items() if key != "chips"}
    if read_back is None:
        return {"version": 1, "cluster": cluster, "shape": job.model.to_dict()}
    comment: Comment = {"version": 1, "id": job.id, "cluster": cluster}
    for name in _HINTED:
        ours, theirs = getattr(job, name), getattr(read_back, name)
        differing = [key for key, value in ours if value != getattr(theirs, key)]
        comment[name] = {key: ours.to_dict().get(key, getattr(ours, key)) for key in differing}
    return {key: value for key, value in comment.items() if value not in (None, {})}


def comment_line(comment: Comment) -> str:
    return f"# meshplan: {json.dumps(comment)}"  # ASCII on one line, whatever the labels hold


def find_comment(text: str) -> Comment:
    found = _LINE.search(text)
    if found is None:
        return {}
    comment: Comment = parse_json(found[1], "the meshplan comment")
    check_version(comment, "meshplan comment")
    if not all(isinstance(comment.get(name, {}), dict) for name in ("cluster", "shape", *_HINTED)):
        raise InputError("the meshplan comment is damaged. Remove that line, and pass --hardware.")
    return comment


def with_comment(job: Job, comment: Comment) -> Job:
    """Apply each section of the comment, unless it would change the run that the options describe."""
    for name in ("id", *_HINTED):
        if name in comment:
            data = job.to_dict()
            with suppress(InputError):
                hinted = Job.parse(
                    data | {name: comment[name] if name == "id" else data.get(name, {}) | comment[name]}
                )
                job = job if differences(job, hinted) else hinted
    return job
