"""Messages name the command line's flags. In Python the same thing is an argument."""

import re

_ARGUMENTS = (
    *("price", "max-params", "inference-tokens", "unique-tokens", "law", "moe", "chips", "hardware", "days"),
    *("flops", "money", "target-loss", "batch", "batch-tokens", "seq-len", "vocab", "top-k", "profile"),
    *("dp", "tp", "pp", "ep", "dp-axes", "tp-axes", "trainer", "to"),
)
_RELIABILITY = ("mtbf-hours", "restart-minutes", "checkpoint-seconds", "checkpoint-every-minutes")
_FLAG = re.compile(r"(?<![\w-])--([a-z]+(?:-[a-z]+)*)(?![\w-])(?: ([a-z]*\d\w*(?:\.\d+)?)\b)?")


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
