"""Messages name the command line's flags. Elsewhere the same thing has another name."""

import re

_ON_PAGE = {
    "price": "“$ a chip-hour”",
    "max-params": "“Largest model”",
    "inference-tokens": "“Tokens to serve”",
    "unique-tokens": "“Unique tokens”",
    "law": "“Law”",
    "moe": "experts",
    "chips": "“Chips”",
    "hardware": "“Hardware”",
    "days": "“Days”",
}
_ARGUMENTS = (
    *_ON_PAGE,
    *("flops", "money", "target-loss", "batch", "batch-tokens", "seq-len", "vocab", "top-k", "profile"),
    *("dp", "tp", "pp", "ep", "dp-axes", "tp-axes", "trainer", "to"),
)
_RELIABILITY = ("mtbf-hours", "restart-minutes", "checkpoint-seconds", "checkpoint-every-minutes")
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?![\w-])(?: ([a-z]*\d\w*(?:\.\d+)?)\b)?")


def for_page(text: str) -> str:
    """Flags as the labels of the explorer's fields. One that has no field is left as it is."""
    return _FLAG.sub(
        lambda flag: flag[0].replace(f"--{flag[1]}", _ON_PAGE.get(flag[1], f"--{flag[1]}")), text
    )


def _argument(flag: re.Match[str]) -> str:
    name, value = flag.groups()
    key, rest = name.replace("-", "_"), f" {value}" if value else ""
    if name.endswith("-column"):
        return f'columns={{"{key.removesuffix("_column")}": …}}{rest}'
    if name in _RELIABILITY:
        return f'reliability={{"{key}": …}}{rest}'
    if name not in _ARGUMENTS:
        return flag[0]  # a trainer's own
    if not value:
        return f"{key}={'True' if name == 'moe' else '…'}"
    return f"{key}={value}" if re.fullmatch(r"[\d.e]+", value) else f'{key}="{value}"'


def for_python(text: str) -> str:
    """Flags as keyword arguments."""
    return _FLAG.sub(_argument, text)
