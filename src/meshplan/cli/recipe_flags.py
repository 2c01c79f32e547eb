"""A flag for each key of the recipe, made from the recipe's own fields."""

from dataclasses import dataclass, field, make_dataclass
from typing import TYPE_CHECKING, Annotated, Any

import typer

from meshplan.cli.options import given, text_option
from meshplan.spec.recipe import CHOICES, Recipe

_PANEL = "Recipe"
_LISTS = ("offload", "recompute_modules", "lora_targets")
_LORA_KEYS = {
    "lora_targets": "The matmuls that get adapters. Default: all but the head.",
    "lora_base": "How the frozen weights are stored; 4bit is QLoRA.",
    "lora_fp32_activations": "Keep activations in fp32, as some QLoRA scripts do.",
}


def _flag(key: str, description: str) -> Any:
    name = key.replace("_", "-")
    if key in CHOICES:
        metavar, choices = "LIST" if key in _LISTS else "NAME", ", ".join(CHOICES[key])
        names = f"{'Any' if key in _LISTS else 'One'} of {choices}{'; or none' * (key == 'offload')}."
        return Annotated[str | None, text_option(f"--{name}", metavar, f"{description} {names}", _PANEL)]
    if key == "lora_fp32_activations" or Recipe.model_fields[key].annotation == bool | None:
        switch = typer.Option(
            f"--{name}/--no-{name}", help=description, rich_help_panel=_PANEL, show_default=False
        )
        return Annotated[bool | None, switch]
    return Annotated[
        str | None, text_option(f"--{name}", "RANK" if key == "lora" else "N", description, _PANEL)
    ]


@dataclass(frozen=True)
class _Flags:
    def keys(self) -> dict[str, Any]:
        """Those of the recipe that were given."""
        keys = given(**vars(self))
        lora = {key.removeprefix("lora_"): keys.pop(key) for key in _LORA_KEYS if key in keys}
        lora |= {"rank": keys["lora"]} if "lora" in keys else {}
        return keys | ({"lora": lora} if lora else {})


if TYPE_CHECKING:
    RecipeFlags = _Flags
else:
    _DESCRIPTIONS = {key: each.description for key, each in Recipe.model_fields.items()} | _LORA_KEYS
    RecipeFlags = make_dataclass(
        "RecipeFlags",
        [(key, _flag(key, text), field(default=None)) for key, text in _DESCRIPTIONS.items()],
        bases=(_Flags,),
        frozen=True,
    )
