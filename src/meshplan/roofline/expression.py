"""Arithmetic that remembers how it was written, and the values that it is worked out against."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import reduce
from typing import Any, Literal, TypeAlias

import numpy as np

Unit = Literal["", "s", "days", "bytes", "bytes/s", "FLOPs", "FLOP/s", "tokens", "share", "ratio", "flag"]
Term: TypeAlias = "Expression | float"


def _divide(top: Any, bottom: Any) -> Any:
    if isinstance(top, np.ndarray) or isinstance(bottom, np.ndarray):
        with np.errstate(divide="ignore"):
            return top / bottom
    return top / bottom if bottom else math.inf


_OPERATIONS: dict[str, Callable[..., Any]] = {
    "+": operator.add,
    "-": operator.sub,
    "*": operator.mul,
    "/": _divide,
    "^": operator.pow,
    ">": operator.gt,
    "<=": operator.le,
    "max": lambda *values: reduce(np.maximum, values),
    "min": lambda *values: reduce(np.minimum, values),
    "sqrt": np.sqrt,
    "ceil": np.ceil,
    "floor": np.floor,
    "log2": np.log2,
}


def _operator(name: str, *, swapped: bool = False) -> Callable[[Expression, Term], Expression]:
    return lambda self, other: apply(name, other, self) if swapped else apply(name, self, other)


class Expression:
    """Python's operators build a tree. Its value is a float, or an array when an input is one."""

    __add__, __radd__ = _operator("+"), _operator("+", swapped=True)
    __sub__, __rsub__ = _operator("-"), _operator("-", swapped=True)
    __mul__, __rmul__ = _operator("*"), _operator("*", swapped=True)
    __truediv__, __rtruediv__ = _operator("/"), _operator("/", swapped=True)
    __pow__, __gt__, __le__ = _operator("^"), _operator(">"), _operator("<=")

    def value(self, scope: Scope) -> Any:
        raise NotImplementedError


@dataclass(frozen=True, eq=False)
class Number(Expression):
    number: float

    def value(self, scope: Scope) -> float:
        return self.number


@dataclass(frozen=True, eq=False)
class Operation(Expression):
    name: str
    operands: tuple[Expression, ...]

    def value(self, scope: Scope) -> Any:
        return _OPERATIONS[self.name](*[operand.value(scope) for operand in self.operands])


@dataclass(frozen=True, eq=False)
class Choice(Expression):
    """Only the branch that applies is shown, with its condition."""

    condition: Expression
    then: Expression
    otherwise: Expression

    def value(self, scope: Scope) -> Any:
        holds = self.condition.value(scope)
        if isinstance(holds, np.ndarray):
            return np.where(holds, self.then.value(scope), self.otherwise.value(scope))
        return (self.then if holds else self.otherwise).value(scope)


@dataclass(frozen=True, eq=False)
class Symbol(Expression):
    """An input, or with a `definition` a formula. A value that is given replaces the definition."""

    key: str
    glyph: str  # what follows an underscore is a subscript
    meaning: str  # may hold the placeholders of `vocabulary.Words`
    unit: Unit = ""
    definition: Expression | None = None

    def value(self, scope: Scope) -> Any:
        if self.key not in scope.known:
            if self.definition is None:
                raise KeyError(f"{self.key} is an input, and has no value")
            scope.known[self.key] = self.definition.value(scope)
        return scope.known[self.key]


@dataclass(frozen=True, eq=False)
class ArgMin(Expression):
    """The first of the candidates for `variable` at which `objective` is least."""

    objective: Symbol
    variable: Symbol
    candidates: Callable[[Scope], Scope]  # the scope in which `variable` is an array of them

    def value(self, scope: Scope) -> float:
        tried = self.candidates(scope)
        return float(self.variable.value(tried)[np.argmin(self.objective.value(tried))])

    def least(self, scope: Scope) -> float:
        return float(np.min(self.objective.value(self.candidates(scope))))


class Scope:
    """Values by key. Each formula is worked out once, when it is first asked for."""

    def __init__(self, given: Mapping[str, Any]) -> None:
        self.given = dict(given)
        self.known = dict(given)

    def __getitem__(self, expression: Expression) -> float:
        return float(expression.value(self))

    def but(self, **changes: Any) -> Scope:
        return Scope(self.given | changes)


def _lift(term: Term) -> Expression:
    return term if isinstance(term, Expression) else Number(term)


def apply(name: str, *terms: Term) -> Expression:
    return Operation(name, tuple(map(_lift, terms)))


def when(condition: Expression, then: Term, otherwise: Term) -> Expression:
    return Choice(condition, _lift(then), _lift(otherwise))


def larger(*terms: Term) -> Expression:
    return apply("max", *terms)


def smaller(*terms: Term) -> Expression:
    return apply("min", *terms)


def sqrt(term: Term) -> Expression:
    return apply("sqrt", term)


def power_of_two_within(term: Term) -> Expression:
    return apply("^", 2, apply("floor", apply("log2", term)))


def ceil(term: Term) -> Expression:
    return apply("ceil", term)
