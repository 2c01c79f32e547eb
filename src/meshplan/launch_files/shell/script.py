"""Follow a script's assignments and branches, and list the commands that it would start."""

import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import takewhile

from meshplan.errors import InputError
from meshplan.launch_files.shell import syntax
from meshplan.launch_files.shell.arithmetic import (
    Verdict,
    calculate,
    combined,
    holds,
    is_nonzero,
    matches,
    negated,
)
from meshplan.launch_files.shell.parser import parse
from meshplan.launch_files.shell.syntax import Block, Command, Node
from meshplan.launch_files.shell.unknown import doubts, unknown
from meshplan.launch_files.shell.variables import STEP, Values, Variables

MAX_CALL_DEPTH = 12
_SHELLS = ("bash", "sh", "zsh")
_STARTERS = ("srun", "mpirun", "exec", "nohup", "time")
_RUNS_NEXT = ("--command", "--wrap")  # of gcloud, xpk and sbatch
_INERT = {"export", "local", "declare", "readonly", "typeset", "set", "cd", "mkdir", ":", "true", "exit"}
_KEYED = re.compile(r"\[([^\]]*)\]=(.*)", re.DOTALL)
_LET = re.compile(r"\s*([A-Za-z_]\w*)\s*([-+*/]?)=(?!=)(.*)", re.DOTALL)


@dataclass(frozen=True)
class Call:
    line: int
    words: list[str]
    doubt: str  # the unknown values that decide whether it runs


@dataclass
class Script:
    calls: list[Call] = field(default_factory=list)
    variables: dict[str, str] = field(default_factory=dict)
    consulted: set[str] = field(default_factory=set)
    assumed_unset: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # what it writes from here-documents
    unread: list[str] = field(default_factory=list)  # files that it sources, and that were not found


def read_script(
    text: str,
    name: str,
    *,
    environment: Mapping[str, str] | None = None,
    pinned: Mapping[str, str] | None = None,
    include: Callable[[str], str | None] = lambda path: None,
) -> Script:
    """`include` gives the text of another script that this one sources or starts, if it is at hand."""
    reader = _Reader(name, pinned or {}, include)
    reader.values |= {key: (value,) for key, value in (environment or {}).items()}
    try:
        reader.follow(parse(text, name))
    except RecursionError:
        raise InputError(f"{name} has too many nested branches and calls. Simplify the script.") from None
    reader.script.variables = {key: " ".join(values) for key, values in reader.values.items()} | dict(
        reader.pinned
    )
    reader.script.consulted, reader.script.assumed_unset = reader.consulted, list(reader.assumed_unset)
    return reader.script


def _either(one: tuple[str, ...], other: tuple[str, ...], doubt: str) -> tuple[str, ...]:
    """What two branches agree on, then the words of both, each marked with the doubt."""
    is_array = max(len(one), len(other)) > 1
    sides = [list(side) if is_array else " ".join(side).split() for side in (one, other)]
    agreed = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))]
    words = agreed + [word + doubt for side in sides for word in side[len(agreed) :]]
    return tuple(words) if is_array else (" ".join(words),)


class _Reader(Variables):
    def __init__(self, name: str, pinned: Mapping[str, str], include: Callable[[str], str | None]) -> None:
        super().__init__(name, pinned)
        self.script, self._include = Script(), include
        self._functions: dict[str, Node] = {}
        self._printed, self._doubt, self._depth = unknown(), "", 0

    def output_of(self, body: Block) -> str:
        outer, self.testing = self.testing, False
        self._in_subshell(lambda: self.follow(body))
        self.testing = outer
        return {0: "", 1: self._printed.rstrip("\n")}.get(len(body.nodes), unknown())

    def _in_subshell(self, action: Callable[[], object]) -> Values:
        self.spend(len(self.values) // 4)
        before, self.values = self.values, dict(self.values)
        action()
        after, self.values = self.values, before
        return after

    def follow(self, node: Node) -> Verdict:
        self.spend(4 * STEP)
        verdict: Verdict = True
        match node:
            case Command():
                verdict = self._command(node)
            case Block():
                for each in node.nodes:
                    verdict = self.follow(each)
            case syntax.Not():
                verdict = negated(self.follow(node.body))
            case syntax.Chain():
                verdict = self._chain(node)
            case syntax.If():
                self._branch(self.follow(node.condition), node.then, node.otherwise)
            case syntax.While():
                self._while(node)
            case syntax.Case():
                self._case(node)
            case syntax.For():
                if values := self.fields(node.words):
                    self.assign(node.name, (values[0] if len(values) == 1 else unknown(node.name),))
                    self.follow(node.body)
            case syntax.Function():
                self._functions[node.name] = node.body
        return verdict

    def _branch(self, verdict: Verdict, then: Node, otherwise: Node) -> Verdict:
        if isinstance(verdict, bool):
            return self.follow(then if verdict else otherwise)
        outer, self._doubt = self._doubt, doubts(self._doubt, verdict)
        one = self._in_subshell(lambda: self.follow(then))
        other = self._in_subshell(lambda: self.follow(otherwise))
        self._doubt, self._printed = outer, verdict
        self.spend(2 * len(one))
        for name in one | other:
            if one.get(name) == other.get(name):
                self.values[name] = one[name]
            else:
                self.assign(name, _either(one.get(name, ()), other.get(name, ()), verdict))
                self.spend(sum(map(len, self.values[name])))
        return verdict

    def _chain(self, chain: syntax.Chain) -> Verdict:
        verdict = self.follow(chain.first)
        for joiner, node in chain.rest:
            if joiner in ("&&", "||"):
                following = self._branch(verdict if joiner == "&&" else negated(verdict), node, Block())
                skipped = verdict is (joiner == "||")
                verdict = verdict if skipped else combined([verdict, following], decisive=joiner == "||")
            else:
                piped = self._printed
                verdict = self.follow(node)
                if isinstance(node, Command) and node.words == [(syntax.Text("bc", quoted=False),)]:
                    self._printed = calculate(piped.replace("^", "**"), lambda name: unknown())
        return verdict

    def _while(self, loop: syntax.While) -> None:
        """The body is read once, and again for as long as it uses up the script's arguments."""
        waiting = None
        while waiting is None or len(self.values["@"]) < waiting:
            waiting = len(self.values["@"])
            self._branch(self.follow(loop.condition), loop.body, Block())

    def _case(self, case: syntax.Case) -> None:
        subject = self.joined(case.subject)
        rest = Block()
        for patterns, body in reversed(case.arms):
            verdict = combined([matches(subject, self.joined(each)) for each in patterns], decisive=True)
            if isinstance(verdict, bool):
                rest = body if verdict else rest
            else:
                undecided = Command(
                    0, words=[(syntax.Text(word, quoted=True),) for word in ("test", verdict)]
                )
                rest = Block((syntax.If(undecided, body, rest),))
        self.follow(rest)

    def _assign(self, assignment: syntax.Assignment) -> None:
        name = assignment.name
        before = self.values.get(name, ()) if assignment.append or assignment.index else ()
        if assignment.is_array:
            values = (*before, *self.fields(assignment.words))
            for found in filter(None, map(_KEYED.fullmatch, values[len(before) :])):
                self.assign(f"{name}[{found[1]}]", (found[2],))
        elif assignment.index:
            values = (*before, self.joined(assignment.words[0]))
            self.assign(self.entry(name, assignment.index), values[-1:])
        else:
            values = ("".join(before[:1]) + self.joined(assignment.words[0]), *before[1:])
        self.spend(sum(map(len, values)) // 8 + len(values))
        self.assign(name, values)

    def _command(self, command: Command) -> Verdict:
        program = self.fields(command.words[:1])
        self.testing = program in (["["], ["test"])
        words = program + self.fields(command.words[1:])
        self.testing = False
        for assignment in command.assignments:
            self._assign(assignment)
        document = None if command.document is None else self.joined(command.document)
        self._printed = unknown()
        verdict = self._builtin(words, document, command.line) if words else True
        if command.output and words[:1] in (["cat"], ["echo"]):
            self.script.files[self.joined(command.output)] = self._printed
        return verdict

    def _builtin(self, words: list[str], document: str | None, line: int) -> Verdict:
        match words:
            case ["[", *test, "]"] | ["test", *test]:
                return holds(test)
            case ["let", expression]:
                return self._let(expression)
            case ["echo" | "printf", *texts]:
                plain = words[0] == "echo" and not (texts and texts[0] in ("-n", "-e"))
                self._printed = " ".join(texts) if plain else unknown()
            case ["expr", *terms]:
                self._printed = calculate(" ".join(terms), lambda name: unknown())
            case ["cat"] if document is not None:
                self._printed = document
            case ["read", *_, name]:
                self.assign(name, (unknown() if document is None else document,))
            case ["unset", *names]:
                self.values = {
                    key: value for key, value in self.values.items() if key not in names or key == "@"
                }
            case ["shift", *count]:
                self.values["@"] = self.values["@"][2 if count == ["2"] else 1 :]
            case ["false" | "getopts", *_]:
                return False
            case ["eval", *texts]:
                return self._nested(" ".join(texts), line)
            case ["source" | ".", path, *_]:
                self._source(path, line)
            case [name, *arguments] if name in self._functions:
                self._invoke(self._functions[name], arguments, line)
            case [name, *_] if name not in _INERT:
                self._call(words, document, line)
                return unknown()
        return True

    def _let(self, expression: str) -> Verdict:
        if found := _LET.fullmatch(expression):
            name, symbol, rest = found.groups()
            self.assign(name, (calculate(f"{name} {symbol} ({rest})" if symbol else rest, self.scalar),))
            return True
        return is_nonzero(calculate(expression, self.scalar))

    def _source(self, path: str, line: int) -> None:
        text = self._include(path)
        if text is None:
            self.script.unread.append(path)
        else:
            self._nested(text, line, name=path.rpartition("/")[2])

    def _call(self, words: list[str], document: str | None, line: int) -> None:
        """Record a program's start, and follow any shell code that it is handed."""
        in_shell = False
        for at, word in enumerate(words):
            in_shell = in_shell or word.rpartition("/")[2] in _SHELLS
            if word in _RUNS_NEXT or (in_shell and re.fullmatch(r"-[a-z]*c", word)):
                code = "".join(words[at + 1 : at + 2])
            elif word.startswith(tuple(f"{flag}=" for flag in _RUNS_NEXT)):
                code = word.partition("=")[2]
            else:
                continue
            self.script.calls.append(Call(line, words[:at] + words[at + 2 :], self._doubt))
            self._nested(code, line)
            return
        self.script.calls.append(Call(line, words, self._doubt))
        at = next((at for at, word in enumerate(words) if word.endswith(".sh")), -1)
        if document and (in_shell or words[0] == "sbatch"):
            self._nested(document, line)
        elif at >= 0 and words[0] in (words[at], *_SHELLS, *_STARTERS):
            text = self._include(words[at])
            if text is not None:
                self._invoke(text, words[at + 1 :], line, name=words[at].rpartition("/")[2])

    def _invoke(self, code: str | Node, arguments: list[str], line: int, name: str | None = None) -> None:
        outer, self.values["@"] = self.values["@"], tuple(arguments)
        self._nested(code, line, name)
        self.values["@"] = outer

    def _nested(self, code: str | Node, line: int, name: str | None = None) -> Verdict:
        if self._depth >= MAX_CALL_DEPTH:
            raise InputError(
                f"{self.name}, line {line}: calls nest deeper than the limit of {MAX_CALL_DEPTH}. "
                "Check for a function or a file that calls itself."
            )
        if isinstance(code, str):
            self.spend(10 * len(code))
            code = parse(code, name) if name else parse("\n" * (line - 1) + code, self.name)
            self.spend(line)
        self._depth += 1
        verdict = self.follow(code)
        self._depth -= 1
        return verdict
