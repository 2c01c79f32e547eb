"""ZeRO's settings that size its buffers. The cost model prices their defaults, so `check` reports others."""

from meshplan.errors import InputError
from meshplan.launch_files.options import Options
from meshplan.launch_files.shell.unknown import is_unknown

# In elements: each key's default in runtime/zero/config.py, and the first stage that uses it.
_DEFAULTS = {
    "reduce_bucket_size": (5e8, 1),
    "allgather_bucket_size": (5e8, 1),
    "sub_group_size": (1e9, 3),
    "stage3_prefetch_bucket_size": (5e7, 3),
    "stage3_max_live_parameters": (1e9, 3),
    "stage3_max_reuse_distance": (1e9, 3),
}
_NOTICEABLE = 2.5e8  # elements, which is half a gigabyte in bf16
# Every tensor below this threshold stays whole on every chip. Past a million elements, that includes
# matrices.
_THRESHOLD, _SMALL_TENSOR = "stage3_param_persistence_threshold", 1e6


def _key(options: Options, name: str) -> str:
    """DeepSpeed also takes the names of stage 3 without their prefix."""
    short = f"zero_optimization.{name.removeprefix('stage3_')}"
    return short if options.has(short) else f"zero_optimization.{name}"


def _size(options: Options, key: str) -> float | None:
    """None if it is left out, unknown or "auto". Reading it does not mark it as modelled."""
    text = options.peek(key)
    if text is None or is_unknown(text) or text.strip().lower() == "auto":
        return None
    try:
        return float(text)
    except ValueError:
        raise InputError(f'{options.spelled(key)} must be a number of elements, or "auto".') from None


def accept_usual_sizes(options: Options, zero: int) -> list[str]:
    """Accept every size that is not much above its default, and return a note on those much below it.

    A larger one is left unread, so it is reported as an option that costs memory.
    """
    smaller = []
    for name, (default, first_stage) in _DEFAULTS.items():
        key = _key(options, name)
        size = _size(options, key) if zero >= first_stage else None
        excess = 0.0 if size is None else size - default
        if excess < _NOTICEABLE:
            options.accept(key)
        if excess <= -_NOTICEABLE:
            smaller.append(name)
    threshold = _key(options, _THRESHOLD)
    if zero < 3 or (_size(options, threshold) or 0) <= _SMALL_TENSOR:
        options.accept(threshold)
    if not smaller:
        return []
    return [
        f"It lowers {', '.join(smaller)}. DeepSpeed's defaults are priced, so the job may need a "
        "few GiB less."
    ]
