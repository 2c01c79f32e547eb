"""Every formula, by its key."""

from collections.abc import Iterator

from meshplan.roofline import collectives, dense, experts, memory, mixed, pipeline, pods, symbols, training
from meshplan.roofline.expression import Symbol
from meshplan.roofline.sharding import SHARDINGS
from meshplan.roofline.times import SchemeTimes


def _declared() -> Iterator[Symbol]:
    for module in (symbols, collectives, dense, mixed, experts, pipeline, pods, memory, training):
        for each in vars(module).values():
            if isinstance(each, Symbol):
                yield each
            elif isinstance(each, SchemeTimes):
                yield from each.formulas
    for sharding in SHARDINGS.values():
        yield from (sharding.forward_bytes, sharding.backward_bytes)


ALL_SYMBOLS = tuple(dict.fromkeys(_declared()))
SYMBOLS = {symbol.key: symbol for symbol in ALL_SYMBOLS}
