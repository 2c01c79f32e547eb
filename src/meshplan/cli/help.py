"""Each command's help: the few options that most people need, and then the rest by topic."""

from collections import defaultdict
from typing import Any

from typer.core import TyperCommand

_FIRST, _LAST = "Start with these", "Other options"
_SETTING = ("--hardware", "--chips", "--seq-len", "--batch")
# A command that is not listed has few enough options to read them all.
_MOST_NEEDED = {
    "plan": (*_SETTING, "--tokens", "--lora", "--trainer", "--export"),
    "estimate": (*_SETTING, "--tp", "--pp", "--zero", "--micro-batch", "--recompute", "--lora"),
    "budget": ("--flops", "--hardware", "--chips", "--days", "--law", "--output"),
    "roofline": ("--hardware", "--batch-tokens", "--dp", "--tp"),
    "check": ("--hardware", "--chips", "--model", "--set", "--fix", "--output"),
    "diagnose": ("--log", "--trace", "--step-time", "--hardware"),
    "calibrate": ("--log", "--job", "--nccl", "--runs", "--output"),
}


class Command(TyperCommand):
    def get_short_help_str(self, limit: int = 0) -> str:
        """The first sentence, whole: the list of commands would cut it off at the end of the line."""
        return " ".join((self.help or "").split()).partition(". ")[0].removesuffix(".") + "."

    def format_options(self, ctx: Any, formatter: Any) -> None:
        needed = _MOST_NEEDED.get(self.name or "", ())
        sections: dict[str, list[tuple[str, str]]] = defaultdict(list, {"Arguments": [], _FIRST: []})
        first = {}
        for parameter in self.get_params(ctx):
            if (record := parameter.get_help_record(ctx)) is None:
                continue
            if parameter.param_type_name == "argument":
                sections["Arguments"].append(
                    (parameter.metavar or record[0], getattr(parameter, "help", None) or "")
                )
            elif flag := next((each for each in parameter.opts if each in needed), None):
                first[flag] = record
            else:
                sections[getattr(parameter, "rich_help_panel", None) or _LAST].append(record)
        sections[_FIRST] = [first[flag] for flag in needed]
        rest = sections.pop(_LAST)
        is_alone = not any(records for title, records in sections.items() if title != "Arguments")
        for title, records in (*sections.items(), ("Options" if is_alone else _LAST, rest)):
            if records:
                with formatter.section(title):
                    formatter.write_dl(records, col_max=26)
