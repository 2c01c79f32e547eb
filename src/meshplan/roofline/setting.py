"""What a user chooses, and the limits that the choices put on each other."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Annotated

from pydantic import BeforeValidator, Field

from meshplan.errors import InputError
from meshplan.roofline.expression import Scope
from meshplan.roofline.inputs import figures_of, shape_of
from meshplan.spec.base import Amount, Count, Value
from meshplan.spec.hardware import Hardware
from meshplan.spec.job import Degree
from meshplan.spec.model import Model
from meshplan.spec.quantity import parse_quantity

Share = Annotated[Amount, Field(ge=0.001, le=1)]
Axes = Annotated[Count, Field(le=3)]

DEFAULTS = {
    "pp": 1,
    "ep": 1,
    "microbatches": 8,
    "tokens": 15e12,
    "mfu": 0.4,
    "bytes_per_param": 10,
    "array_bytes": 1e9,
    "members": 4,
}


class Choices(Value):
    """A field that is left out has its value in `DEFAULTS`, or the one that suits the hardware."""

    pp: Annotated[Count, Field(le=1024)] | None = None
    ep: Degree | None = None
    microbatches: Degree | None = None
    dp_axes: Axes | None = None
    tp_axes: Axes | None = None
    tokens: Annotated[Count, Field(le=10**18)] | None = None
    mfu: Share | None = None
    bytes_per_param: Annotated[float, Field(ge=2, le=64), BeforeValidator(parse_quantity)] | None = None


class Setting(Choices):
    batch_tokens: Annotated[Count, Field(le=2**48)]
    dp: Degree = 1
    tp: Degree = 1
    sustained: bool = False


@dataclass(frozen=True)
class Limit:
    key: str
    most: float
    reason: str


def limits(values: Mapping[str, float], hardware: Hardware) -> Iterator[Limit]:
    """In the order in which they depend on each other: each reads `values` when its turn comes."""
    yield Limit("active_experts", values["experts"], "a token cannot use more experts than there are")
    yield Limit("shared_experts", values["active_experts"] - 1, "the router picks at least one expert")
    routed = round(values["experts"] - values["shared_experts"])
    if values["torus"]:
        yield Limit("ep", 1, "the roofline of expert parallelism is for switched fabrics")
    else:
        yield Limit("ep", routed, f"the model has {routed if values['experts'] > 1 else 'no'} routed experts")
    yield Limit("pp", values["layers"], f"the model has {values['layers']:.0f} layers")
    axes = (hardware.torus_axes or 1) if values["torus"] else 1
    reason = f"the torus has {axes} axes in all" if values["torus"] else "only a torus has axes"
    both = values["dp"] > 1 and values["tp"] > 1
    yield Limit("tp_axes", max(axes - both, 1), reason)
    yield Limit("dp_axes", max(axes - both * values["tp_axes"], 1), reason)


def defaults_for(model: Model, hardware: Hardware) -> dict[str, float]:
    shape = shape_of(model)
    return DEFAULTS | shape.values | figures_of(hardware) | {"active_params": shape.active_params}


def scope_of(model: Model, hardware: Hardware, setting: Setting) -> Scope:
    values = defaults_for(model, hardware) | setting.to_dict()
    if setting.tp_axes and not setting.dp_axes:
        values["dp_axes"] = max((hardware.torus_axes or 1) - setting.tp_axes, 1)
    for limit in limits(values, hardware):
        if values[limit.key] > limit.most + 1e-9:
            fix = "Leave it out." if limit.most == 1 else f"Use at most {limit.most:g}."
            raise InputError(f"{limit.key} is {values[limit.key]:g}, but {limit.reason}. {fix}")
    return Scope({key: float(value) for key, value in values.items()})
