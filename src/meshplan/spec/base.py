"""The base class of every spec, and the wording of pydantic's validation errors for users."""

import re
from collections.abc import Iterator
from typing import Annotated, Any, Self, get_args

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from meshplan.errors import InputError, Key, listed, shown, suggestion
from meshplan.spec.quantity import parse_count, parse_quantity

Whole = Annotated[int, BeforeValidator(parse_count)]
Count = Annotated[int, Field(ge=1), BeforeValidator(parse_count)]
CountOrZero = Annotated[int, Field(ge=0), BeforeValidator(parse_count)]
Amount = Annotated[float, Field(gt=0), BeforeValidator(parse_quantity)]
ANY_CASE = BeforeValidator(lambda name: name.strip().lower() if isinstance(name, str) else name)


class Value(BaseModel):
    """A frozen, validated value."""

    model_config = ConfigDict(frozen=True, extra="forbid", defer_build=True, allow_inf_nan=False)

    @classmethod
    def parse(cls, data: object, *, at: str = "") -> Self:
        """Validate plain data. `at` names the key that holds it, for the message."""
        try:
            return cls.model_validate(data)
        except ValidationError as error:
            raise refusal_of(cls, error, at) from None

    def __repr_args__(self) -> Iterator[tuple[str | None, Any]]:
        return ((key, value) for key, value in super().__repr_args__() if value not in (None, ()))

    def to_dict(self) -> dict[str, Any]:
        """The plain data that `parse` takes."""
        return self.model_dump(mode="json", exclude_none=True)


def _nested(annotation: Any) -> Iterator[type[BaseModel]]:
    if isinstance(annotation, type) and issubclass(annotation, BaseModel):
        yield annotation
    for argument in get_args(annotation):
        yield from _nested(argument)


def _place(root: type[BaseModel], fault: Any, at: str) -> tuple[type[BaseModel], list[str]]:
    """The spec that holds the key at fault, and the path to that key."""
    owner, path = root, [at] if at else []
    for step in fault["loc"]:
        field = owner.model_fields.get(str(step))
        if field and step != fault["loc"][-1]:
            owner = next(_nested(field.annotation), owner)
        is_item = isinstance(step, int) and step == fault["loc"][-1] and fault["type"] == "literal_error"
        if not (str(step).startswith("<") or is_item):  # the tags of a union are not keys
            path.append(str(step)[:60])
    return owner, path


def missing_keys(names: list[str]) -> InputError:
    if names[0].endswith("lora.rank"):
        return InputError("Adapters need a rank. Add ", Key("recipe.lora.rank", "16"), ".", field=names[0])
    ending = " are missing. Add them." if len(names) > 1 else " is missing. Add it."
    return InputError(*listed([Key(name) for name in names[:12]]), ending, field=names[0])


def refusal_of(root: type[BaseModel], error: ValidationError, at: str = "") -> InputError:
    # A misspelt key also shows as a missing one; the misspelling is the cause.
    faults = error.errors()
    first = min(faults, key=lambda each: each["type"] != "extra_forbidden")
    if first["type"] == "missing":
        absent = [each for each in faults if each["type"] == "missing"]
        return missing_keys([".".join(_place(root, each, at)[1]) for each in absent])
    owner, path = _place(root, first, at)
    where, cause = ".".join(path), first.get("ctx", {}).get("error")
    if not isinstance(cause, InputError):
        return InputError(_explain(first, owner, path), field=where or None)
    place = [Key(where), ": "] if where else []
    return InputError(*place, *cause.parts, field=".".join(filter(None, [where, cause.field])) or None)


def _explain(first: Any, owner: type[BaseModel], path: list[str]) -> str:
    where, value = ".".join(path), first["input"]
    match first["type"]:
        case "extra_forbidden":
            return f"Unknown key {where}. {suggestion(path[-1], owner.model_fields)}"
        case "literal_error":
            choices = re.findall(r"'([^']*)'", first["ctx"]["expected"])
            fix = suggestion(str(value), choices) if choices else f"Use {first['ctx']['expected']}."
            return f"{where} cannot be {shown(value)}. {fix}"
        case "value_error":
            cause = str(first["ctx"]["error"])
            return f"{where}: {cause}" if where else cause
        case "model_type":
            return (
                f"{where or 'The input'} is {shown(value)}, but it should be an object with keys and values."
            )
    wanted = first["msg"].replace("Input should", "it should")
    return f"{where or 'The input'} is {shown(value)}, but {wanted[0].lower()}{wanted[1:]}."


def divisors(number: int) -> list[int]:
    """All divisors, in order."""
    small = [each for each in range(1, int(number**0.5) + 1) if number % each == 0]
    return sorted({*small, *(number // each for each in small)})


def nearest_options(values: list[int], near: int) -> str:
    """Up to ten of the values, for a message."""
    nearest = sorted(sorted(values, key=lambda value: max(value / near, near / value))[:10])
    return ", ".join(map(str, nearest))
