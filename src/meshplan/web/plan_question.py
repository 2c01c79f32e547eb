"""What the Plan view asks. A field that the views do not share is the key `plan.FIELD` of a link."""

from collections.abc import Mapping
from typing import Annotated, Any, Self

from pydantic import Field, model_validator

from meshplan.readers.jobs import job_from, request_from
from meshplan.search.request import PlanRequest
from meshplan.search.scaling import RunTerms
from meshplan.spec.base import Amount, Count, Value, Whole
from meshplan.spec.job import Job, Layout, Precision, Recompute, Schedule, Stack
from meshplan.spec.recipe import SWITCHES, Recipe
from meshplan.trainers.presets import recipe_of
from meshplan.trainers.registry import EXPORT_TARGETS, trainer_of_framework
from meshplan.web.scene import Price, Scene

ROWS = 8
STACK_KEYS = ("attention", "compile", "dp_overlap", "year")
_EQUALISED = ("master_weights", "gradients", "gradient_traffic")  # by a search over several trainers


def plan_request(data: dict[str, Any]) -> PlanRequest:
    return PlanRequest.parse(request_from(data, files=False))


def flattened(data: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    """Nested data as the page's state holds it: `recipe.lora.rank`, and lists as text."""
    flat: dict[str, Any] = {}
    for key, value in data.items():
        if isinstance(value, dict):
            flat |= flattened(value, f"{prefix}{key}.")
        elif value is not None:
            flat[prefix + key] = (",".join(value) or "none") if isinstance(value, list) else value
    return flat


def _nested(flat: dict[str, Any]) -> dict[str, Any]:
    data = {key: value for key, value in flat.items() if "." not in key}
    groups: dict[str, dict[str, Any]] = {}
    for key in flat.keys() - data.keys():
        group, _, rest = key.partition(".")
        groups.setdefault(group, {})[rest] = flat[key]
    return data | {group: _nested(keys) for group, keys in groups.items()}


class Pins(Value):
    """A key that is set is held, and the search chooses the rest."""

    trainer: str | None = None
    dp: Count | None = None
    tp: Count | None = None
    cp: Count | None = None
    pp: Count | None = None
    ep: Count | None = None
    etp: Count | None = None
    zero: Whole | None = None
    shard: Count | None = None
    sp: bool | None = None
    vpp: Count | None = None
    micro_batch: Count | None = None
    recompute: Recompute | None = None
    schedule: Schedule | None = None
    first_stage_less: Whole | None = None
    last_stage_less: Whole | None = None
    tp_overlap: bool | None = None
    recipe: Recipe = Field(default_factory=Recipe)

    @model_validator(mode="before")
    @classmethod
    def _dotted_keys(cls, data: object) -> object:
        return _nested({key[:100]: value for key, value in data.items()}) if isinstance(data, dict) else data

    def pinned(self) -> dict[str, Any]:
        """By their keys in the page. Of a recipe, only what a search may choose is part of a layout."""
        data = self.model_dump(mode="json", exclude_none=True, include=set(Pins.model_fields))
        switches = {key: value for key, value in data["recipe"].items() if key in SWITCHES}
        return flattened(data | {"recipe": switches})


class Search(Pins, Scene):
    precision: Precision | None = None
    document_len: Count | None = None
    attention: str | None = None
    compile: bool | None = None
    dp_overlap: bool | None = None
    year: Count | None = None
    exact: bool = False  # no search: blanks take the trainer's usual values, as in a job file

    def _stated(self) -> dict[str, Any]:
        work = {"seq_len": self.seq_len, "global_batch": self.batch}
        return {
            "model": self.model,
            "cluster": self.cluster,
            "workload": work
            | {key: value for key in ("precision", "document_len") if (value := getattr(self, key))},
            "layout": self.given(Layout, Layout.model_fields),
            "stack": self.given(Stack, ["tp_overlap", *STACK_KEYS]),
            "recipe": self.recipe,
        }

    def request(self) -> PlanRequest:
        return plan_request(
            self._stated() | {"trainers": [self.trainer] if self.trainer else [], "top": ROWS}
        )

    def job(self) -> Job:
        data = self._stated()
        if self.trainer:  # a job may also name a framework that has no rules here
            known = EXPORT_TARGETS.get(self.trainer)
            data["stack"]["framework"] = known.framework if known else self.trainer
        return job_from(data, files=False)

    def added_numerics(self, recipe: Mapping[str, Any]) -> dict[str, Any]:
        """As pins, the numerics of a plan's recipe that its search chose, such as fp32 gradients.

        A search over several trainers gives them all the same numerics. Pinning one trainer would bring back
        its own, and so make another job, unless these are pinned with it.
        """
        added = (key for key in _EQUALISED if getattr(self.recipe, key) is None)
        return flattened({key: recipe.get(key) for key in added}, "recipe.")

    def holding(self, pins: Pins) -> Self:
        """The same work under other pins."""
        kept = {key: value for key, value in self.recipe.stated().items() if key not in SWITCHES}
        return self.model_copy(
            update=dict(pins) | {"recipe": Recipe.parse(pins.recipe.stated() | kept), "exact": False}
        )


class Question(Search):
    tokens: Annotated[Amount, Field(ge=1, le=1e20)] | None = None
    price: Price | None = None
    pick: Annotated[Count, Field(le=ROWS)] = 1  # older links name the chosen layout by its place
    chosen: Pins | None = None  # None: whichever layout is first
    undecided: bool = False  # the job is a launch file's, with options that could change whether it fits
    versus: Pins | None = None  # a second layout, to set beside it

    def search(self) -> Search:
        """All that decides the ranking, and nothing else."""
        return Search.model_construct(**{key: getattr(self, key) for key in Search.model_fields})

    @property
    def is_decided(self) -> bool:
        return not (self.exact and self.undecided)

    @property
    def terms(self) -> RunTerms:
        is_fine_tuning = self.recipe.lora or self.trainer == "transformers"
        return RunTerms(self.tokens or (1e8 if is_fine_tuning else 1e12), self.price)


def pins_of(job: Job) -> dict[str, Any]:
    stack: dict[str, Any] = {
        "trainer": trainer_of_framework(job.stack.framework),
        "tp_overlap": job.stack.tp_overlap,
    }
    recipe = job.recipe
    if recipe.lora or job.cluster.chips == 1:
        # Here two rows of a ranking may differ in these alone, so even their usual values must be pinned.
        usual = recipe_of(job)
        recipe = recipe.model_copy(update={"loss": usual.loss, "offload": usual.offload})
    return Pins.model_construct(**stack, **dict(job.layout), recipe=recipe).pinned()
