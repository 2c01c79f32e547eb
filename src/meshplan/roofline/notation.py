"""A formula as people read it: in symbols and with its values put in, as text and as MathML."""

import math
from dataclasses import dataclass
from html import escape

from meshplan.formatting import count, seconds, significant
from meshplan.roofline.expression import ArgMin, Choice, Expression, Number, Operation, Scope, Symbol, Unit

_SUM, _PRODUCT, _POWER, _ATOM = range(4)
_BRACKETS = {"ceil": ("⌈", "⌉"), "floor": ("⌊", "⌋")}
_SIGNS = {"+": "+", "-": "−", ">": ">", "<=": "≤"}
_OPPOSITE = {">": "<=", "<=": ">"}
_DECIMAL_PREFIXES = ((1e15, "P"), (1e12, "T"), (1e9, "G"), (1e6, "M"), (1e3, "k"), (1, ""))


@dataclass(frozen=True)
class Forms:
    text: str
    mathml: str


@dataclass(frozen=True)
class Written:
    """One formula at one setting."""

    symbol: Forms
    symbolic: Forms | None  # None for an input, or a formula whose value was given
    substituted: Forms | None
    conditions: tuple[str, ...]  # why this branch of the formula applies
    terms: tuple[Symbol, ...]


def quantity(value: float, unit: Unit) -> str:
    """A value with its unit. Units are decimal."""
    if math.isinf(value):
        return "∞"
    match unit:
        case "s":
            return seconds(value)
        case "flag":
            return "yes" if value else "no"
        case "days":
            return f"{significant(value)} days"
        case "share":
            return f"{100 * value:.3g}%"
        case "ratio":
            return f"{significant(value)}×"
        case "bytes" | "bytes/s" | "FLOP/s" if 1 <= value < 1e18:
            scale, prefix = next(each for each in _DECIMAL_PREFIXES if value >= 0.9995 * each[0])
            return f"{value / scale:.3g} {prefix}{unit.replace('bytes', 'B')}"
    text = count(value) if value >= 1e6 else f"{value:,.0f}" if value % 1 == 0 else significant(value)
    return f"{text} {unit.replace('bytes', 'B')}" if unit in ("bytes", "bytes/s", "FLOP/s") else text


def _figure(value: float) -> str:
    if math.isinf(value):
        return "∞"
    if value % 1 == 0 and abs(value) < 1e6:
        return f"{value:,.0f}"
    if 1e-3 <= abs(value) < 1e6:
        return f"{float(f'{value:.4g}'):,g}"
    mantissa, exponent = f"{value:.3e}".split("e")
    return f"{mantissa.rstrip('0').rstrip('.')}e{int(exponent)}"


def _resolved(node: Expression, scope: Scope, conditions: list[str]) -> Expression:
    """The tree without the branches that do not apply."""
    if isinstance(node, Choice):
        holds, test = bool(scope[node.condition]), node.condition
        if isinstance(test, Operation):
            test = test if holds else Operation(_OPPOSITE[test.name], test.operands)
            conditions.append(_Text(None).write(_resolved(test, scope, [])))
        return _resolved(node.then if holds else node.otherwise, scope, conditions)
    if isinstance(node, Operation):
        return Operation(node.name, tuple(_resolved(each, scope, conditions) for each in node.operands))
    return node


def _symbols(node: Expression) -> list[Symbol]:
    if isinstance(node, Operation):
        return [symbol for operand in node.operands for symbol in _symbols(operand)]
    if isinstance(node, ArgMin):
        return [node.objective]
    return [node] if isinstance(node, Symbol) else []


class _Text:
    """Writes symbols, or with a scope their values."""

    fraction_binds = _PRODUCT

    def __init__(self, scope: Scope | None) -> None:
        self.scope = scope

    def write(self, node: Expression, least: int = _SUM) -> str:
        """`least` is how tightly the result must bind to need no brackets."""
        if isinstance(node, Number):
            return self.number(node.number)
        if isinstance(node, Symbol):
            return self.symbol(node)
        if isinstance(node, ArgMin):
            names = type(self)(None)
            return self.call("argmin", [names.write(node.objective)], names.write(node.variable))
        assert isinstance(node, Operation)
        written, binds = self._operation(node.name, node.operands)
        return written if binds >= least else self.bracket(written, "(", ")")

    def _operation(self, name: str, operands: tuple[Expression, ...]) -> tuple[str, int]:
        first, last = operands[0], operands[-1]
        if name in _SIGNS:
            right = self.write(last, _PRODUCT if name == "-" else _SUM)
            return self.infix(self.write(first), f" {_SIGNS[name]} ", right), _SUM
        if name == "*":
            left, right = (self.write(each, self._factor_binds(each)) for each in operands)
            return self.infix(left, " × " if self.scope else "·", right), _PRODUCT
        if name == "/":
            return self.fraction(first, last), self.fraction_binds
        if name == "^":
            return self.power(self.write(first, _ATOM), self.write(last, _ATOM)), _POWER
        if name in _BRACKETS:
            return self.bracket(self.write(first), *_BRACKETS[name]), _ATOM
        return self.call(name, [self.write(each) for each in operands]), _ATOM

    @staticmethod
    def _factor_binds(factor: Expression) -> int:
        return _POWER if isinstance(factor, Operation) and factor.name == "/" else _PRODUCT

    def number(self, value: float) -> str:
        return _figure(value)

    def symbol(self, symbol: Symbol) -> str:
        return _figure(self.scope[symbol]) if self.scope else symbol.glyph

    def infix(self, left: str, sign: str, right: str) -> str:
        return left + sign + right

    def bracket(self, inner: str, opening: str, closing: str) -> str:
        return opening + inner + closing

    def fraction(self, top: Expression, bottom: Expression) -> str:
        return f"{self.write(top, _PRODUCT)} / {self.write(bottom, _POWER)}"

    def power(self, base: str, exponent: str) -> str:
        return f"{base}^{exponent}"

    def call(self, name: str, arguments: list[str], over: str = "") -> str:
        return f"{name}{over and '_' + over}({', '.join(arguments)})"


class _MathML(_Text):
    """Each symbol carries its key, so that a page can light it up and open it."""

    fraction_binds = _POWER

    def number(self, value: float) -> str:
        return f"<mn>{_figure(value)}</mn>"

    def symbol(self, symbol: Symbol) -> str:
        key = f'data-key="{symbol.key}"'
        if self.scope:
            return f"<mn {key}>{_figure(self.scope[symbol])}</mn>"
        base, _, subscript = symbol.glyph.partition("_")
        if subscript:
            return f"<msub {key}><mi>{base}</mi><mtext>{subscript}</mtext></msub>"
        return f"<mi {key}>{base}</mi>"

    def infix(self, left: str, sign: str, right: str) -> str:
        tight = ' lspace="0.15em" rspace="0.15em"' if sign.strip() in "·×" else ""
        return f"{left}<mo{tight}>{escape(sign.strip())}</mo>{right}"

    def bracket(self, inner: str, opening: str, closing: str) -> str:
        return f"<mrow><mo>{opening}</mo>{inner}<mo>{closing}</mo></mrow>"

    def fraction(self, top: Expression, bottom: Expression) -> str:
        return f"<mfrac><mrow>{self.write(top)}</mrow><mrow>{self.write(bottom)}</mrow></mfrac>"

    def power(self, base: str, exponent: str) -> str:
        return f"<msup><mrow>{base}</mrow><mrow>{exponent}</mrow></msup>"

    def call(self, name: str, arguments: list[str], over: str = "") -> str:
        if name == "sqrt":
            return f"<msqrt>{arguments[0]}</msqrt>"
        head = f"<munder><mi>{name}</mi>{over}</munder>" if over else f"<mi>{name}</mi>"
        return head + self.bracket("<mo>,</mo>".join(arguments), "(", ")")


def _forms(node: Expression, scope: Scope | None) -> Forms:
    return Forms(_Text(scope).write(node), f"<math>{_MathML(scope).write(node)}</math>")


def written(symbol: Symbol, scope: Scope) -> Written:
    if symbol.definition is None or symbol.key in scope.given:
        return Written(_forms(symbol, None), None, None, (), ())
    conditions: list[str] = []
    tree = _resolved(symbol.definition, scope, conditions)
    return Written(
        symbol=_forms(symbol, None),
        symbolic=_forms(tree, None),
        substituted=_forms(tree, scope),
        conditions=tuple(dict.fromkeys(conditions)),
        terms=tuple(dict.fromkeys(_symbols(tree))),
    )


def term_value(symbol: Symbol, term: Symbol, scope: Scope) -> float:
    """What is minimised is shown at its minimum, not at the setting in hand."""
    tree = _resolved(symbol.definition or symbol, scope, [])
    return tree.least(scope) if isinstance(tree, ArgMin) else scope[term]


def in_symbols(expression: Expression) -> str:
    """An expression without branches, as text."""
    return _Text(None).write(expression)
