"""Make a job of three sources: the reading of the file, its meshplan comment, and the user's flags."""

from typing import Any

from meshplan.catalog.hardware import LARGEST_HOST, chip_of
from meshplan.errors import InputError
from meshplan.handoff.comment import Comment
from meshplan.launch_files.config_format import ConfigFormat, Given, Reading
from meshplan.launch_files.models import preset_like, shape_of
from meshplan.readers.jobs import job_from
from meshplan.spec.change import Parts
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job
from meshplan.spec.model import Model
from meshplan.spec.precision import NUMBER_FORMATS
from meshplan.spec.recipe import QUANTISED_KEYS
from meshplan.trainers.registry import EXPORT_TARGETS


def unsized(cluster: dict[str, Any]) -> Cluster:
    """The cluster before its size is known, for the figures of its chip."""
    return Cluster.parse({"chips": cluster.get("slices") or 1} | cluster, at="cluster")


def cluster_of(
    given: Given, comment: Comment, chips: object, each: int | None, notes: list[str]
) -> dict[str, Any]:
    """The keys of a `Cluster`. `chips` and `each` are the launcher's processes, in all and per node."""
    noted: dict[str, Any] = comment.get("cluster", {})
    if given.cluster.get("hardware", noted.get("hardware")) != noted.get("hardware"):
        noted = {}
    cluster = noted | dict(given.cluster)
    if "hardware" not in cluster:
        raise InputError(
            "it does not say which hardware it runs on. Pass --hardware, as in --hardware h100.",
            field="cluster.hardware",
        )
    domain = chip_of(unsized(cluster)).scale_up_domain
    total = cluster.get("chips", chips)
    spans_nodes = isinstance(total, int) and total > (each or 0) > 1
    if spans_nodes and not noted and domain <= LARGEST_HOST and each != domain:
        cluster.setdefault("chips_per_node", each)
    if isinstance(chips, int) and total != chips:
        notes.append(f"Its launcher starts {chips} processes; it is priced on {total} chips, as asked.")
    return cluster


def job_of(
    config_format: ConfigFormat,
    reading: Reading,
    given: Given,
    comment: Comment,
    cluster: dict[str, Any],
    notes: list[str],
) -> Job:
    model = (
        given.model
        or reading.model
        or (Model.parse(comment["shape"], at="model") if "shape" in comment else None)
    )
    if model is None:
        raise InputError(
            "it does not give the model's shape. Pass --model, with a preset or a config.json.", field="model"
        )
    if reading.model and shape_of(model) != shape_of(reading.model):
        notes.append("--model differs from the shape in the file, and is priced in its place.")
    if model.name == "model" and not comment and (preset := preset_like(model)):
        model = model.model_copy(update={"name": preset.name, "family": preset.family})
    if given.vocab:
        model = Model.parse(model.to_dict() | {"vocab": given.vocab}, at="model")
    stated = {
        "model": model,
        "cluster": cluster | reading.cluster,
        "workload": reading.workload,
        "layout": reading.layout | ({} if model.moe else {"etp": 1}),
        "stack": {"framework": EXPORT_TARGETS[config_format.trainer].framework} | reading.stack,
        "recipe": {
            key: value for key, value in reading.recipe.items() if key not in _displaced(given, reading)
        },
    }
    over: Parts = {
        "workload": {"precision": given.precision, "document_len": given.document_len},
        "layout": {"recompute": given.recompute},
        "recipe": given.recipe,
    }
    return job_from(stated, files=False, over=over)


def _displaced(given: Given, reading: Reading) -> set[str]:
    """The keys of the file's recipe that no longer apply once --recompute or --precision overrides it."""
    keys = set()
    if given.recompute and given.recompute.strip().lower() != reading.layout.get("recompute"):
        keys |= {"recompute_layers", "recompute_modules"}
    number_format = NUMBER_FORMATS.get((given.precision or "").strip().lower())
    return keys | set(QUANTISED_KEYS if number_format and not number_format.quantised else ())
