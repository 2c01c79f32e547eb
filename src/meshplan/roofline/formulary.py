"""Every formula, by topic and by key."""

from collections.abc import Iterator
from types import ModuleType

from meshplan.roofline import collectives, dense, experts, memory, mixed, pipeline, pods, symbols, training
from meshplan.roofline.clocks import Clocks
from meshplan.roofline.expression import Symbol
from meshplan.roofline.sharding import SHARDINGS

_MODULES = {
    "Notation": symbols,
    "Collectives": collectives,
    "DP, FSDP and TP": dense,
    "FSDP with TP": mixed,
    "Expert parallelism": experts,
    "Pipelining": pipeline,
    "Across {domain}s": pods,
    "Memory": memory,
    "A step and a run": training,
}


def _symbols_in(module: ModuleType) -> Iterator[Symbol]:
    for each in vars(module).values():
        if isinstance(each, Symbol):
            yield each
        elif isinstance(each, Clocks):
            yield from each.formulas


def _topics() -> dict[Symbol, str]:
    """A module imports only from those above it, so a symbol is first met where it is declared."""
    topics: dict[Symbol, str] = {}
    for topic, module in _MODULES.items():
        for symbol in _symbols_in(module):
            topics.setdefault(symbol, topic)
    for sharding in SHARDINGS.values():
        topics |= dict.fromkeys((sharding.forward_bytes, sharding.backward_bytes), "Bytes moved in a layer")
    return topics


TOPICS = _topics()
SYMBOLS = {symbol.key: symbol for symbol in TOPICS}
