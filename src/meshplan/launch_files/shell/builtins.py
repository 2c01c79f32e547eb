"""Assignments, and the shell's built-in commands that set variables, print or test."""

import re
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from itertools import zip_longest

from meshplan.launch_files.shell import syntax
from meshplan.launch_files.shell.arithmetic import Truth, calculate, holds, is_nonzero, negated
from meshplan.launch_files.shell.flow import Flow
from meshplan.launch_files.shell.unknown import is_unknown, unknown, unknown_parts

Saved = dict[str, tuple[str, ...] | None]  # None: it was unset

_KEYED = re.compile(r"\[([^\]]*)\]=(.*)", re.DOTALL)
_LET = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/%]?)=(?!=)(.*)", re.DOTALL)
_STEP = re.compile(r"\s*(?:([A-Za-z_]\w*)(\+\+|--)|(\+\+|--)([A-Za-z_]\w*))\s*")
_NAME = re.compile(r"[A-Za-z_]\w*")


def _echo(arguments: list[str]) -> str:
    switches = arguments[0] if arguments and re.fullmatch(r"-[ne]{1,2}", arguments[0]) else ""
    text = " ".join(arguments[1:] if switches else arguments)
    if "e" in switches and "\\" in text:
        return unknown()
    return text if "n" in switches else text + "\n"


def _printf(arguments: list[str]) -> str:
    """Only formats of plain %s, %d and \\n are known. The format repeats until the values run out."""
    form, *values = (arguments[1:] if arguments[:1] == ["--"] else arguments) or [""]
    pieces = re.split(r"%[sd]", form.replace("\\n", "\n"))
    if len(form) > 200 or re.search(r"[%\\]", "".join(pieces)):
        return unknown()
    slots, text = len(pieces) - 1, []
    for start in range(0, len(values), slots) if slots and values else [0]:
        filled = zip_longest(pieces, values[start : start + slots], fillvalue="")
        text += [piece + value for piece, value in filled]
    return "".join(text)


class Builtins(Flow):
    def __init__(self, name: str, pinned: Mapping[str, str]) -> None:
        super().__init__(name, pinned)
        self._shadowed: list[Saved] = []  # by each running function's local variables

    def _assign(self, assignment: syntax.Assignment) -> None:
        name = assignment.name
        before = self.values.get(name, ()) if assignment.append or assignment.index else ()
        if assignment.is_array:
            values = (*before, *self.fields(assignment.words))
            for found in filter(None, map(_KEYED.fullmatch, values[len(before) :])):
                self.assign(f"{name}[{found[1]}]", (found[2],))
        elif assignment.index:
            value = self.joined(assignment.words[0])
            self.assign(self.entry(name, assignment.index), (value,))
            index = calculate(re.sub(r"[${}]", "", assignment.index), self.scalar)
            at = int(index) if index.isdecimal() else len(before)
            values = (*before[:at], value, *before[at + 1 :])
        else:
            values = ("".join(before[:1]) + self.joined(assignment.words[0]), *before[1:])
        self.spend(sum(map(len, values)) // 8 + len(values))
        self.assign(name, values)

    def declare(self, words: list[str], assignments: list[syntax.Assignment]) -> None:
        """Bare assignments, or those after `export`, `local` and the like."""
        switches = "".join(word for word in words if word.startswith("-"))
        # `export $PAIRS` and `export "A=1"` are assignments only once they are expanded.
        others = [word.partition("=") for word in words[1:] if _NAME.fullmatch(word.partition("=")[0])]
        names = [each.name for each in assignments] + [name for name, _, _ in others]
        is_local = words[:1] in (["local"], ["declare"], ["typeset"]) and "g" not in switches
        for name in names if is_local and self._shadowed else ():
            self._shadowed[-1].setdefault(name, self.values.get(name))
        for assignment in assignments:
            self._assign(assignment)
            if "i" in switches:
                self.assign(assignment.name, (calculate(self.scalar(assignment.name), self.scalar),))
        for name, equals, value in others:
            if equals or (is_local and self._shadowed):
                self.assign(name, (value,))
        if words[:1] == ["export"] or "x" in switches:
            self.spend(len(self.exported) // 4)
            self.exported |= set(names)

    def _restore(self, saved: Saved) -> None:
        for name, values in saved.items():
            if values is None:
                self.values.pop(name, None)
            else:
                self.values[name] = values

    @contextmanager
    def assigned_for_a_command(self, assignments: list[syntax.Assignment]) -> Iterator[None]:
        """`A=1 command` sets A for that command alone."""
        saved = {each.name: self.values.get(each.name) for each in assignments}
        added = saved.keys() - self.exported
        if assignments:
            self.declare(["export"], assignments)
        try:
            yield
        finally:
            self._restore(saved)
            self.exported = self.exported - added if added else self.exported

    @contextmanager
    def function_scope(self, arguments: list[str]) -> Iterator[None]:
        self._shadowed.append({"@": self.values["@"]})
        self.values["@"] = tuple(arguments)
        try:
            yield
        finally:
            self._restore(self._shadowed.pop())

    def builtin(self, words: list[str], document: str | None) -> Truth | None:
        """Run a built-in command and return whether it succeeds. None if it is no built-in."""
        match words:
            case ["[", *test, "]"] | ["test", *test]:
                return holds(test)
            case ["let", *expressions] if expressions:
                return [self._let(each) for each in expressions][-1]
            case ["printf", "-v", name, *arguments]:
                self.assign(name, (_printf(arguments),))
            case ["mapfile" | "readarray", *_, name]:
                self.assign(name, (unknown(),))
            case ["printf", *arguments]:
                self.write_output(_printf(arguments))
            case ["echo", *arguments]:
                self.write_output(_echo(arguments))
            case ["expr", *terms]:
                self.write_output(calculate(" ".join(terms), lambda name: unknown()) + "\n")
            case ["cat"] if document is not None:
                self.write_output(document)
            case ["getopts", letters, name]:
                return self._next_option(letters, name)
            case ["read", *arguments]:
                self._read(arguments, document)
                return document is not None or unknown()
            case ["unset", *names]:
                self._restore(dict.fromkeys(set(names) - {"@"}))
            case ["shift", *count]:
                steps = int(count[0]) if count and re.fullmatch(r"[0-9]{1,4}", count[0]) else 1
                self.values["@"] = self.values["@"][steps:]
            case ["set", "--", *arguments]:
                self.values["@"] = tuple(arguments)
            case ["set", *switches]:
                if "allexport" in switches or any(re.fullmatch(r"-[a-z]*a[a-z]*", s[:20]) for s in switches):
                    self.exported |= {"*"}
            case ["return" | "break" | "continue" as kind, *status]:
                self.jump(kind, negated(is_nonzero(status[0])) if status and kind == "return" else True)
            case ["false", *_]:
                return False
            case [name, *_] if name not in ("cd", "mkdir", ":", "true"):
                return None
        return True

    def _next_option(self, letters: str, name: str) -> bool:
        """`getopts`. In `letters`, a colon follows each option that takes a value."""
        position = "".join(self.values.get("OPTIND", ()))
        at = int(position) if re.fullmatch(r"[1-9][0-9]?", position) else 1
        word, following, *_ = (*(self.lookup("@") or ())[at - 1 :], "", "")
        if not re.match(r"-[A-Za-z]", word):
            return False
        takes_next = f"{word[1]}:" in letters and not word[2:]
        self.assign(name, (word[1] if word[1] in letters else "?",))
        self.assign("OPTARG", (following if takes_next else word[2:],))
        self.assign("OPTIND", (str(at + 1 + takes_next),))
        return True

    def _let(self, expression: str) -> Truth:
        if step := _STEP.fullmatch(expression):
            expression = f"{step[1] or step[4]} {(step[2] or step[3])[0]}= 1"
        if found := _LET.fullmatch(expression):
            name, symbol, rest = found.groups()
            self.assign(name, (calculate(f"{name} {symbol} ({rest})" if symbol else rest, self.scalar),))
            return True
        return is_nonzero(calculate(expression, self.scalar))

    def _read(self, arguments: list[str], document: str | None) -> None:
        switches = "".join(word for word in arguments if word.startswith("-"))
        names = [
            word
            for before, word in zip(["", *arguments], arguments, strict=False)
            if _NAME.fullmatch(word) and not re.fullmatch(r"-[a-z]*[dnptu]", before[:20])
        ]
        text = unknown() if document is None else document if "d" in switches else document.partition("\n")[0]
        if is_unknown(text) and (len(names) > 1 or "a" in switches):
            self.values |= {name: (unknown(name) + unknown_parts(text),) for name in names}
        elif "a" in switches and names:
            self.assign(names[0], tuple(filter(None, self.separator().split(text))))
        else:
            pieces = self.separator().split(text.strip(), len(names) - 1) if len(names) > 1 else [text]
            for name, piece in zip(names, [*pieces, *[""] * len(names)], strict=False):
                self.assign(name, (piece,))
