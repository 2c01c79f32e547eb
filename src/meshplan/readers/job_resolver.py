"""From plain data to a job, for every front end.

Flags and arguments (`over`) are merged into the data first. Defaults are applied only after that, so a flag
acts as if the file had been edited.
"""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from meshplan.catalog.hardware import chip_of, hardware_named
from meshplan.errors import InputError, Key, listed, shown
from meshplan.readers.documents import check_version
from meshplan.readers.hardware import hardware_from, load_hardware
from meshplan.spec.base import Count, Value, missing_keys
from meshplan.spec.batch import sequences_in
from meshplan.spec.change import PARTS, Parts, following_keys, merged_keys
from meshplan.spec.cluster import Cluster
from meshplan.spec.job import Job, Layout, Measured, Source, Stack, Workload
from meshplan.spec.model import MLA, Model, MoE
from meshplan.spec.recipe import Lora, Recipe

Data = dict[str, Any]

_SPECS = (Job, Model, MoE, MLA, Cluster, Workload, Layout, Stack, Recipe, Lora, Measured, Source)
_KEYS = {key for spec in _SPECS for key in spec.model_fields}
_NEEDED = {"cluster": ("hardware", "chips"), "workload": ("seq_len", "global_batch")}


class _BatchInTokens(Value):
    seq_len: Count
    batch_tokens: Count


class Resolver:
    """Turns data into jobs, working out each distinct model and cluster once."""

    def __init__(
        self, base: Path | None, files: bool, over: Parts | None = None, notes: list[str] | None = None
    ) -> None:
        self.base, self.files, self.notes = base, files, [] if notes is None else notes
        self.over = {name: keys for name, keys in _without_nulls(dict(over or {})).items() if keys != {}}
        self._known: dict[tuple[str, str], Any] = {}

    def job(self, data: Any) -> Job:
        if isinstance(data, Job) and self.over:
            data = data.to_dict()
        if not isinstance(data, dict):
            return Job.parse(data)
        _refuse_lookalikes(data)
        check_version(data, "job")
        data = _without_nulls(data)
        try:
            return self._with_defaults(_merged(data, self.over))
        except InputError as error:
            alone = self._or_error(data) if self.over else error
            if isinstance(alone, InputError):
                raise
            if set(data.get("layout", ())) == set(Layout.model_fields):
                return self._rederived(data, alone)
            raise self._conflict(data, error) from None

    def resolved(self, data: Data) -> Data:
        """With the model and the cluster looked up, and the precision that the chip implies."""
        _refuse_missing(data)
        data = data | {
            "model": self._once("model", data["model"], self._model),
            "cluster": self._once("cluster", data["cluster"], self._cluster),
        }
        chip, workload = chip_of(data["cluster"]), _stated(data["workload"])
        if chip.fp16_flops and not chip.bf16_flops and isinstance(workload, dict):
            data["workload"] = {"precision": "fp16"} | workload
        return data

    def _with_defaults(self, data: Data) -> Job:
        data = self.resolved(data)
        stack = _stated(data.get("stack", {}))
        recipe = _stated(data.get("recipe", {}))
        if chip_of(data["cluster"]).fabric == "torus" and isinstance(stack, dict):
            data["stack"] = {"framework": "maxtext"} | stack
        elif isinstance(stack, dict) and isinstance(recipe, dict) and recipe.keys() & {"lora", "sharded_by"}:
            data["stack"] = {"framework": "transformers"} | stack
        return Job.parse(data)

    def _or_error(self, data: Data, over: Parts | None = None) -> Job | InputError:
        try:
            return self._with_defaults(_merged(data, over or {}))
        except InputError as error:
            return error

    def _rederived(self, data: Data, before: Job) -> Job:
        """A job that meshplan wrote states every key, even derived ones such as dp. Derive those again."""
        stale = following_keys(before, self.over)
        kept = {
            name: {key: value for key, value in _stated(data.get(name, {})).items() if key not in stale}
            for name in ("layout", "recipe")
        }
        job = self._with_defaults(_merged(data | kept, self.over))
        moved = [
            f"{name}.{key} is now {'unset' if value is None else str(value).lower()}"
            for name in kept
            for key, value in getattr(job, name)
            if key in stale and value != getattr(getattr(before, name), key)
        ]
        self.notes.append(f"To suit the change, {''.join(map(str, listed(moved)))}.")
        return job

    def _conflict(self, data: Data, error: InputError) -> InputError:
        """Say which overrides conflict with the job's own key. An override that is just bad is left as is."""
        part, _, key = (error.field or "").partition(".")
        if key in self.over.get(part, ()) or key not in _stated(data.get(part, {})):
            return error
        culprits = [
            Key(f"{name}.{each}")
            for name, keys in self.over.items()
            for each in keys
            if str(self._or_error(data, self.over | {name: {**keys, each: None}})) != str(error)
        ]
        if not culprits:
            return error
        verb = "conflicts" if len(culprits) == 1 else "conflict"
        clash = f" {verb} with the job's {error.field}. "
        return InputError(*listed(culprits), clash, *error.parts, field=error.field)

    def _once(self, part: str, value: Any, resolve: Callable[[Any], Any]) -> Any:
        if not isinstance(value, str | dict):
            return resolve(value)
        key = part, repr(value)
        if key not in self._known:
            try:
                self._known[key] = resolve(value)
            except InputError as error:  # kept, so that an unreachable Hub is not asked again for each job
                self._known[key] = error
        if isinstance(found := self._known[key], InputError):
            raise InputError(*found.parts, field=found.field or part)
        return found

    def _model(self, value: Any) -> Model:
        if not isinstance(value, str):
            return Model.parse(value, at="model")
        if self.files:
            from meshplan.readers.models import load_model

            return load_model(value, base=self.base)
        from meshplan.catalog.models import model_named

        return model_named(value)

    def _cluster(self, value: Any) -> Cluster:
        hardware = value.get("hardware") if isinstance(value, dict) else None
        if isinstance(hardware, dict):
            value = value | {"hardware": hardware_from(hardware, at="cluster.hardware")}
        elif isinstance(hardware, str):
            chip = load_hardware(hardware, base=self.base) if self.files else hardware_named(hardware).name
            value = value | {"hardware": chip}
        cluster = Cluster.parse(value, at="cluster")
        chip_of(cluster)  # refuses an unknown override
        return cluster


def _stated(part: Any) -> Any:
    """Of a part that is already a spec, the keys that it was given."""
    return {key: getattr(part, key) for key in part.model_fields_set} if isinstance(part, Value) else part


def _merged(data: Data, over: Parts) -> Data:
    """`over` may give the batch as `workload.batch_tokens`. A value of None sets nothing."""
    data = dict(data)
    for name, keys in over.items():
        if name not in PARTS or not isinstance(keys, Mapping):
            raise InputError(f"{name} is {shown(keys)}, but it should hold keys and values.", field=name)
        if isinstance(stated := _stated(data.get(name, {})), dict):
            data[name] = merged_keys(stated, _without_nulls(dict(keys), 0))
    if over.get("workload", {}).get("batch_tokens") is not None and isinstance(data["workload"], dict):
        if "global_batch" in over["workload"]:
            both = listed([Key("workload.global_batch"), Key("workload.batch_tokens")])
            raise InputError(*both, " both set the batch. Give one of them.", field="workload.batch_tokens")
        tokens = data["workload"].pop("batch_tokens")
        _refuse_missing(data | {"workload": data["workload"] | {"global_batch": tokens}})
        step = {"seq_len": data["workload"]["seq_len"], "batch_tokens": tokens}
        whole = _BatchInTokens.parse(step, at="workload")
        data["workload"]["global_batch"] = sequences_in(whole.batch_tokens, whole.seq_len, tokens)
    return data


def _refuse_missing(data: Data) -> None:
    """Name all that is missing at once, unless a misspelt key is the cause."""
    absent = [] if "model" in data else ["model"]
    absent += [
        f"{name}.{key}"
        for name, keys in _NEEDED.items()
        if isinstance(part := data.get(name, {}), dict)
        for key in keys
        if key not in part
    ]
    if not absent:
        return
    specs: dict[str, type[Value]] = {"": Job, "cluster": Cluster, "workload": Workload}
    for name, spec in specs.items():
        part = data.get(name, {}) if name else data
        if isinstance(part, dict) and part.keys() - {*spec.model_fields, "trainers", "top"}:
            spec.parse(part, at=name)
    raise missing_keys(absent)


def _without_nulls(data: Data, depth: int = 2) -> Data:
    """Data frames and spreadsheets write null for a key that a row leaves out."""
    return {
        key: _without_nulls(value, depth - 1) if depth and isinstance(value, dict) else value
        for key, value in data.items()
        if value is not None or key not in _KEYS
    }


def _refuse_lookalikes(data: Data) -> None:
    if "model" in data:
        return
    if "plans" in data:
        raise InputError("This is a list of plans, not a job. Give one plan's job: jq '.plans[0].job'.")
    if "job" in data:
        raise InputError("This holds a job under the key job. Give that part alone: jq '.job'.")
    if "model_type" in data or "architectures" in data:
        raise InputError(
            "This is a model's config, not a job. Name it as the model of a job, beside cluster and workload."
        )
