"""Characters to words: quoting, variables, arithmetic and command substitution."""

import re
from abc import ABC, abstractmethod
from bisect import bisect_right
from collections.abc import Iterator
from contextlib import contextmanager

from meshplan.errors import InputError
from meshplan.launch_files.shell.syntax import Arithmetic, Block, Part, Substitution, Text, Variable, Word

MAX_NESTING = 40
MAX_PIECES = 300_000  # of a text's scanning; a word takes about six
_CONTINUATION = r"\\\n"
_SPACES = rf"(?:[ \t\xa0]+|{_CONTINUATION}|\\[ \t]*\Z)*"  # no-break spaces come from pasting
_BLANKS, _BLANKS_IN_BACKTICKS = (re.compile(rf"{_SPACES}(?:#[^{ends}]*)?") for ends in ("\n", "\n`"))
_CONTINUED = re.compile(_CONTINUATION)
_BARE = re.compile(r"[^ \t\xa0\n;&|<>()'\"\\$`]+")
_INSIDE = re.compile(r"[^'\"\\$`(){}\]]+")
_SIMPLE_VARIABLE = re.compile(r"\$([A-Za-z_]\w*|[\d@*#?$!-])", re.ASCII)
_BRACED_VARIABLE = re.compile(
    r"\$\{([#!](?!\}))?(\w+|[@*#?$!-])(?:\[([^\]\n]{1,100})\])?(:?[-=+?]|##?|%%?|\^\^|,,)?", re.ASCII
)
_ESCAPED_STRING = re.compile(r"\$'((?:[^'\\]|\\.)*+)'", re.DOTALL)


class Scanner(ABC):
    def __init__(self, text: str, name: str, depth: int = 0) -> None:
        self.text, self.name, self.depth, self.at = text, name, depth, 0
        self.closer = ""  # of the command substitution that is open
        self._pieces = 0
        self._line_starts = [0, *(found.end() for found in re.finditer("\n", text))]

    @abstractmethod
    def substitution(self, closer: str) -> Block:
        """The commands up to a closing parenthesis or backtick."""

    def line(self, at: int | None = None) -> int:
        return bisect_right(self._line_starts, self.at if at is None else at)

    def error(self, problem: str, at: int | None = None) -> InputError:
        return InputError(f"{self.name}, line {self.line(at)}: {problem}")

    @contextmanager
    def nested(self) -> Iterator[None]:
        self.depth += 1
        if self.depth > MAX_NESTING:
            raise self.error(f"nesting is over the limit of {MAX_NESTING} levels. Simplify the script.")
        yield
        self.depth -= 1

    def match(self, pattern: re.Pattern[str]) -> re.Match[str] | None:
        self._pieces += 1
        if self._pieces > MAX_PIECES:
            raise self.error(
                "the script is past the limit of about 50,000 words or 10,000 commands. "
                "Give only the launch part."
            )
        found = pattern.match(self.text, self.at)
        if found:
            self.at = found.end()
        return found

    def take(self, literal: str) -> bool:
        found = self.text.startswith(literal, self.at)
        self.at += len(literal) * found
        return found

    def peek(self) -> str:
        return self.text[self.at : self.at + 1]

    def skip_blanks(self) -> None:
        self.match(_BLANKS_IN_BACKTICKS if self.closer == "`" else _BLANKS)

    def word(self) -> Word:
        """The word here, which is empty at an operator."""
        parts: list[Part] = []
        while (char := self.peek()) and char != self.closer:
            if found := self.match(_BARE):
                parts.append(Text(found[0], quoted=False))
            elif char in "'\"\\$`":
                parts += self._special(quoted=False)
            else:
                break
        return tuple(parts)

    def until(self, closer: str, *, quoted: bool) -> Word:
        """The parts up to an unmatched `closer`, or to the end if that is empty."""
        start, parts, parentheses = self.at, list[Part](), 0
        active = "\\$`" + '"' * bool(closer) + "'" * (not quoted)
        with self.nested():
            while not (closer and parentheses <= 0 and self.take(closer)):
                char = self.peek()
                if not char and not closer:
                    break
                if not char:
                    raise self.error(f"the closing {closer} is missing. Add it.", start)
                if found := self.match(_INSIDE):
                    parts.append(Text(found[0], quoted))
                elif char in active:
                    parts += self._special(quoted)
                else:
                    parentheses += (closer == "))") * ((char == "(") - (char == ")"))
                    parts.append(Text(char, quoted))
                    self.at += 1
        return tuple(parts)

    def _special(self, quoted: bool) -> Word:
        start = self.at
        if self.match(_CONTINUED):
            return ()
        if self.take("\\"):
            char = self.peek()
            self.at += len(char)
            return (Text(f"\\{char}" if quoted and char not in '\\$`"' else char, quoted=True),)
        if self.take("'"):
            self.at = self.text.find("'", self.at) + 1
            if not self.at:
                raise self.error("the closing ' is missing. Add it.", start)
            return (Text(self.text[start + 1 : self.at - 1], quoted=True),)
        if self.take('"'):
            return self.until('"', quoted=True) or (Text("", quoted=True),)
        if not quoted and (found := self.match(_ESCAPED_STRING)):
            return (
                Text(found[1].replace(r"\n", "\n").replace(r"\t", "\t").replace(r"\'", "'"), quoted=True),
            )
        return (self._expansion(quoted),)

    def _expansion(self, quoted: bool) -> Part:
        for opener, closer in (("$((", "))"), ("$[", "]")):
            if self.take(opener):
                return Arithmetic(self.until(closer, quoted=True), quoted)
        for opener, closer in (("$(", ")"), ("`", "`")):
            if self.take(opener):
                return Substitution(self.substitution(closer), quoted)
        if found := self.match(_BRACED_VARIABLE):
            prefix, name, index, operator = found.groups()
            operand = self.until("}", quoted=quoted)
            operator = {"#": "length", "!": "other"}.get(prefix) or operator or ("other" if operand else "")
            return Variable(name, quoted, index, operator, operand)
        if found := self.match(_SIMPLE_VARIABLE):
            return Variable(found[1], quoted)
        self.at += 1
        return Text("$", quoted)
