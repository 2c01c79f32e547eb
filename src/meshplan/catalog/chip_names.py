"""Which chip of the catalogue a name means, as nvidia-smi, rocm-smi, JAX or a person writes it."""

import re
from collections.abc import Mapping

from meshplan.formatting import GIB

_IGNORED_WORDS = re.compile(
    r"nvidia|amd|google|aws|instinct|geforce|tesla|generation|blackwell|server|workstation|edition"
    r"|sxm\d?|hbm\d?e?|oam|vf|ac|[hd]gx|gpu|rtx|tpu"
)
_OTHER_SPELLINGS = {
    **{"v5lite": "v5e", "v5litepod": "v5e", "v6lite": "v6e", "trillium": "v6e"},
    **{"7x": "v7", "v7x": "v7", "ironwood": "v7", "trainium2": "trn2"},
}
# Chips of their own, whose names look like a slip for that of a chip in the catalogue.
_OTHER_CHIPS = {"a10", "a500", "a1000", "l4", "l40", "mi250", "6000"}
_HOST_MEMORY = {("gh200", 480), ("gh200", 120)}  # nvidia-smi names a GH200 by its CPU's memory


def _parts(name: str) -> tuple[list[str], int | None]:
    """The words that tell chips apart, and the memory in GB if the name gives it."""
    text = re.sub(r"^(rtx|tpu)", r"\1 ", name[:200].strip().lower())
    memory = re.search(r"(?<![a-z\d])(\d{1,4}) ?gi?b?(?![a-z\d])", text)
    words = re.findall(r"[a-z\d]+", text.replace(memory[0], " ") if memory else text)
    words = [word for word in words if not _IGNORED_WORDS.fullmatch(word)]
    return _OTHER_SPELLINGS.get("".join(words), " ".join(words)).split(), memory and int(memory[1])


def chip_called(name: str, memory_bytes: Mapping[str, float]) -> str | None:
    """`memory_bytes` is by the catalogue's names. None unless exactly one of them is meant."""
    words, size = _parts(name)
    if ("".join(words), size) in _HOST_MEMORY:
        size = None
    meant = [
        known
        for known, memory in memory_bytes.items()
        if "".join(_parts(known)[0]) == "".join(words) and (not size or 0.9 < memory / GIB / size < 1.05)
    ]
    return meant[0] if len(meant) == 1 else None


def chip_hint(name: str, known: list[str]) -> str:
    """H100 and H200 are different chips, not typos, so guess only at a name that is cut short or doubled."""
    words, size = _parts(name)
    typed, cores = "".join(words), {each: "".join(_parts(each)[0]) for each in known}
    near = [each for each, core in cores.items() if core.startswith(typed) or typed == core + core[-1]]
    if len(typed) > 1 and near and not size and typed not in _OTHER_CHIPS:
        return f"Did you mean {' or '.join(near[:4])}?"
    return f"Choose from {', '.join(known)}. For another chip, give a file of its figures."
