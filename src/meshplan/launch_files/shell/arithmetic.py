"""The shell's integer arithmetic and its `test` command."""

import ast
import operator
import re
import warnings
from collections.abc import Callable
from fnmatch import fnmatchcase

from meshplan.launch_files.shell.unknown import is_unknown, known_part, unknown, unknown_parts

# True, False, or else the markers of the unknown values that it depends on.
Truth = bool | str

_NAME = re.compile(r"[A-Za-z_]\w*")
_LARGEST = 2**63


def _divide(left: int, right: int) -> int:
    return abs(left) // abs(right) * (1 if (left < 0) == (right < 0) else -1)


_OPERATORS: dict[type[ast.AST], Callable[[int, int], int]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.Div: _divide,
    ast.Mod: lambda left, right: left - right * _divide(left, right),
    ast.Pow: lambda left, right: int(left ** min(right, 64)),
    ast.LShift: lambda left, right: left << min(right, 64),
    ast.RShift: operator.rshift,
    ast.Lt: operator.lt,
    ast.LtE: operator.le,
    ast.Gt: operator.gt,
    ast.GtE: operator.ge,
    ast.Eq: operator.eq,
    ast.NotEq: operator.ne,
}
_COMPARISONS = {"-eq": "==", "-ne": "!=", "-lt": "<", "-le": "<=", "-gt": ">", "-ge": ">="}


def _value(node: ast.expr) -> int:
    match node:
        case ast.Constant(int(number)):
            result = number
        case ast.UnaryOp(ast.USub() | ast.UAdd() as sign, operand):
            result = -_value(operand) if isinstance(sign, ast.USub) else _value(operand)
        case ast.BinOp(left, symbol, right) | ast.Compare(left, [symbol], [right]):
            result = int(_OPERATORS[type(symbol)](_value(left), _value(right)))
        case ast.BoolOp(symbol, operands):
            result = int((all if isinstance(symbol, ast.And) else any)(map(_value, operands)))
        case _:
            raise ValueError
    if abs(result) >= _LARGEST:
        raise ValueError
    return result


def calculate(expression: str, lookup: Callable[[str], str]) -> str:
    """The value of $((expression)) in digits, or else the markers of what it depends on."""
    if len(expression) > 500:
        return unknown()
    values = {name: lookup(name) or "0" for name in _NAME.findall(known_part(expression))}
    if missing := unknown_parts(expression, *values.values()):
        return missing
    text = _NAME.sub(lambda found: f"({values[found[0]][:500]})", " ".join(expression.split()))
    if not re.fullmatch(r"[-+*/%()<>=!&|\d ]{1,500}", text, re.ASCII):
        return unknown()
    try:
        return str(_value(ast.parse(text.replace("&&", " and ").replace("||", " or "), mode="eval").body))
    except (SyntaxError, ValueError, KeyError, ZeroDivisionError, RecursionError, MemoryError):
        return unknown()


def negated(truth: Truth) -> Truth:
    return truth if isinstance(truth, str) else not truth


def combined(truths: list[Truth], *, decisive: bool) -> Truth:
    """With `decisive` True this is `or`, and with False it is `and`."""
    if any(truth is decisive for truth in truths):
        return decisive
    return unknown_parts(*(truth for truth in truths if isinstance(truth, str))) or not decisive


def is_nonzero(value: str) -> Truth:
    return unknown_parts(value) or value != "0"


def matches(text: str, pattern: str) -> Truth:
    return pattern == "*" or unknown_parts(text, pattern) or fnmatchcase(text[:1000], pattern[:200])


def _found(pattern: str, text: str) -> Truth:
    """Only patterns that Python reads as the shell does, and that cannot take long."""
    is_plain = re.fullmatch(r"[\w\s^$.*+?/\][-]{1,100}", pattern) and len(re.findall("[*+?]", pattern)) < 3
    if is_unknown(text) or not is_plain or "[[" in pattern or len(text) > 200:
        return unknown_parts(text, pattern) or unknown()
    try:
        with warnings.catch_warnings(action="ignore"):
            return re.search(pattern, text) is not None
    except re.error:
        return unknown()


def _split(words: list[str], separators: tuple[str, ...]) -> list[list[str]]:
    groups: list[list[str]] = [[]]
    for word in words:
        if word in separators:
            groups.append([])
        else:
            groups[-1].append(word)
    return groups


def holds(words: list[str]) -> Truth:
    """The result of `test` or `[ ... ]`. A test of the file system is unknown."""
    if "(" in words:
        return unknown_parts(*words) or unknown()
    for separators, decisive in ((("||", "-o"), True), (("&&", "-a"), False)):
        if len(groups := _split(words, separators)) > 1:
            return combined([holds(group) for group in groups], decisive=decisive)
    match words:
        case [] | ["-z" | "-n"]:
            return bool(words)
        case ["!", *rest] if len(rest) <= 3:
            return negated(holds(rest))
        case [text] | ["-n", text]:
            return bool(known_part(text)) or unknown_parts(text) or False
        case ["-z", text]:
            return negated(holds([text]))
        case [left, "=" | "==" | "!=" as symbol, right]:
            return negated(matches(left, right)) if symbol == "!=" else matches(left, right)
        case [text, "=~", pattern]:
            return _found(pattern, text)
        case [left, symbol, right] if symbol in _COMPARISONS:
            if not (left and right):
                return False
            return is_nonzero(calculate(f"({left}) {_COMPARISONS[symbol]} ({right})", unknown))
    return unknown_parts(*words) if any(map(is_unknown, words)) else unknown()
