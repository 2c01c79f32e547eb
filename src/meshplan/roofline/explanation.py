"""A result with the working behind it."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

from meshplan.roofline.expression import Scope, Symbol
from meshplan.roofline.notation import Forms, quantity, term_value, written
from meshplan.roofline.vocabulary import Words


@dataclass(frozen=True)
class Term:
    key: str
    symbol: str
    meaning: str
    shown: str


@dataclass(frozen=True)
class Explanation:
    key: str
    meaning: str
    value: float | None  # None when it is unbounded
    shown: str  # the value with its unit
    symbol: Forms
    symbolic: Forms | None  # None for an input
    substituted: Forms | None
    conditions: tuple[str, ...]
    terms: tuple[Term, ...]


def finite(value: float) -> float | None:
    return value if math.isfinite(value) else None


def explain(symbol: Symbol, scope: Scope, words: Words) -> Explanation:
    forms = written(symbol, scope)
    return Explanation(
        key=symbol.key,
        meaning=words.fill(symbol.meaning),
        value=finite(scope[symbol]),
        shown=quantity(scope[symbol], symbol.unit),
        symbol=forms.symbol,
        symbolic=forms.symbolic,
        substituted=forms.substituted,
        conditions=forms.conditions,
        terms=tuple(
            Term(
                each.key,
                each.glyph,
                words.fill(each.meaning),
                quantity(term_value(symbol, each, scope), each.unit),
            )
            for each in forms.terms
        ),
    )


def with_their_terms(symbols: Iterable[Symbol], scope: Scope) -> list[Symbol]:
    """These symbols and all that they rest on, each after its own terms."""
    found: dict[Symbol, None] = {}

    def visit(symbol: Symbol) -> None:
        if symbol not in found:
            for term in written(symbol, scope).terms:
                visit(term)
            found[symbol] = None

    for symbol in symbols:
        visit(symbol)
    return list(found)
