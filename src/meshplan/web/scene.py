"""The state in the page's bar, which every view sends."""

from typing import Annotated

from pydantic import BeforeValidator, ConfigDict, Field

from meshplan.catalog.hardware import hardware_named
from meshplan.catalog.models import model_named
from meshplan.spec.base import Count, Value
from meshplan.spec.cluster import MAX_CHIPS, Cluster
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Workload
from meshplan.spec.model import Model
from meshplan.spec.profile import Profile


def _preset(value: object) -> object:
    """A name is only ever a preset: never a path or a Hub id."""
    return model_named(value) if isinstance(value, str) else value


def _chip(value: object) -> object:
    return hardware_named(value).name if isinstance(value, str) else Hardware.parse(value)


PresetOrModel = Annotated[Model, BeforeValidator(_preset, json_schema_input_type=str | Model)]
NameOrHardware = Annotated[str | Hardware, BeforeValidator(_chip)]


class Body(Value):
    """A request's body. FastAPI wants its schema built at once, which specs otherwise put off."""

    model_config = ConfigDict(defer_build=False)


class Scene(Body):
    """A view's request extends this with its own fields."""

    model: PresetOrModel
    hardware: NameOrHardware
    chips: Annotated[Count, Field(le=MAX_CHIPS)]
    seq_len: Annotated[Count, Field(le=2**24)]
    batch: Annotated[Count, Field(le=2**24)]  # sequences
    profile: Profile | None = None

    @property
    def cluster(self) -> Cluster:
        return Cluster(hardware=self.hardware, chips=self.chips)

    @property
    def workload(self) -> Workload:
        return Workload(seq_len=self.seq_len, global_batch=self.batch)
