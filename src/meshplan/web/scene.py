"""The state that the views share: the cluster, its price, and the work."""

from typing import Annotated, Any

from pydantic import BeforeValidator, Field

from meshplan.catalog.hardware import hardware_named
from meshplan.catalog.models import model_named
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.cluster import MAX_CHIPS, Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile
from meshplan.web.problems import blame

CLUSTER_KEYS = ("chips_per_node", "scale_out_gbit_per_chip", "hbm_gib", "slices")


def _preset(value: object) -> object:
    """A name is only ever a preset: never a path or a Hub id."""
    return model_named(value) if isinstance(value, str) else value


def _chip(value: object) -> object:
    return hardware_named(value).name if isinstance(value, str) else Hardware.parse(value)


def _without_dollar_sign(value: object) -> object:
    return value.strip().removeprefix("$") if isinstance(value, str) else value


PresetOrModel = Annotated[Model, BeforeValidator(_preset, json_schema_input_type=str | Model)]
NameOrHardware = Annotated[str | Hardware, BeforeValidator(_chip)]
Dollars = Annotated[Amount, BeforeValidator(_without_dollar_sign)]
Price = Annotated[Dollars, Field(ge=1e-6, le=1e6)]


class Machines(Value):
    """The one cluster of all views."""

    hardware: NameOrHardware
    chips: Annotated[Count, Field(le=MAX_CHIPS)]
    seq_len: Annotated[Count, Field(le=2**24)]
    profile: Profile | None = None
    chips_per_node: Count | None = None
    scale_out_gbit_per_chip: Amount | None = None
    hbm_gib: Amount | None = None
    slices: Count | None = None

    def given(self, kind: type[Value], keys: Any, **others: object) -> dict[str, Any]:
        """The keys that are set, each checked alone so that a fault is marked at its own field."""
        given = {key: getattr(self, key) for key in keys if getattr(self, key) is not None}
        for key, value in given.items():
            with blame(key):
                kind.parse({key: value, **others})
        return given

    @property
    def cluster_changes(self) -> dict[str, Any]:
        """How the cluster differs from the catalogue's."""
        return self.given(Cluster, CLUSTER_KEYS, hardware=self.hardware, chips=self.chips)

    @property
    def cluster(self) -> Cluster:
        return Cluster.parse({"hardware": self.hardware, "chips": self.chips, **self.cluster_changes})


class Scene(Machines):
    """A view's request extends this with its own fields."""

    model: PresetOrModel
    batch: Annotated[Count, Field(le=2**24)]  # sequences

    @property
    def workload(self) -> Workload:
        return Workload(seq_len=self.seq_len, global_batch=self.batch)
