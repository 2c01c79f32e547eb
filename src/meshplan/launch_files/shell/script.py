"""Follow a script's commands, and list the programs that it would start."""

import re
from collections.abc import Callable, Mapping
from contextlib import ExitStack
from dataclasses import dataclass, field

from meshplan.errors import InputError
from meshplan.launch_files.shell.arithmetic import Truth
from meshplan.launch_files.shell.builtins import Builtins
from meshplan.launch_files.shell.flow import Jump
from meshplan.launch_files.shell.parser import parse
from meshplan.launch_files.shell.syntax import DECLARATIONS, Command, Node
from meshplan.launch_files.shell.unknown import unknown
from meshplan.launch_files.shell.variables import Values
from meshplan.launch_files.slurm import directives, slurm_environment
from meshplan.readers.text import SCRIPT_SUFFIXES

MAX_CALL_DEPTH = 12
_SHELLS = ("bash", "sh", "zsh")
_STARTERS = ("srun", "sbatch", "mpirun", "mpiexec", "exec", "nohup", "time", "env", "timeout", "torchrun")
_CODE_FLAGS = ("--command", "--COMMAND", "--wrap")  # gcloud, xpk and sbatch take shell code in these
_PYTHON_LAUNCHERS = ("xpk.py", "multihost_runner.py", "multihost_job.py")  # MaxText's, which have such a flag
_EDITORS, _COPIERS = ("sed", "yq", "perl"), ("cp", "mv", "ln")
_REMOTE_SHELLS = ("ssh", "pdsh")
_SETTING = re.compile(r"([A-Za-z_]\w*)=(.*)", re.DOTALL)


@dataclass(frozen=True)
class Call:
    """One start of a program, with its arguments expanded."""

    line: int
    words: list[str]
    doubt: str  # the unknown values that decide whether it runs
    environment: Values = field(default_factory=dict)
    outer: tuple[list[str], ...] = ()  # the commands that it runs under, such as srun
    exits: int = 0  # how many times the script would have ended before it
    end: tuple[str, int] = ("", 0)  # the text that it stands in, and where its last word ends
    followed: bool = False  # it runs shell code, whose calls come next


@dataclass
class Script:
    calls: list[Call] = field(default_factory=list)
    consulted: set[str] = field(default_factory=set)
    assumed_unset: list[str] = field(default_factory=list)
    files: dict[str, str] = field(default_factory=dict)  # what it writes from here-documents
    unread: list[str] = field(default_factory=list)  # files that it sources, and that were not found
    rewritten: list[str] = field(default_factory=list)  # files that programs edit or replace, as sed -i does
    followed: dict[str, set[tuple[int, int]]] = field(default_factory=dict)  # by text, the spans reached


def read_script(
    text: str,
    name: str,
    *,
    pinned: Mapping[str, str] | None = None,
    include: Callable[[str], str | None] = lambda path: None,
) -> Script:
    """`include` gives the text of another script that this one sources or starts, if it is at hand."""
    reader = _Reader(name, pinned or {}, include)
    reader.submit(["sbatch"], text)
    try:
        reader.follow(parse(text, name))
    except RecursionError:
        raise InputError(f"{name} has too many nested branches and calls. Simplify the script.") from None
    reader.script.consulted, reader.script.assumed_unset = reader.consulted, list(reader.assumed_unset)
    return reader.script


class _Reader(Builtins):
    def __init__(self, name: str, pinned: Mapping[str, str], include: Callable[[str], str | None]) -> None:
        super().__init__(name, pinned)
        self.script, self._include = Script(), include
        self._outer: tuple[list[str], ...] = ()
        self._depth = self._exits = 0

    def submit(self, words: list[str], text: str) -> None:
        """Go on as the batch job that `sbatch` would make of this text."""
        words = ["sbatch", *directives(text), *words[1:]]
        if len(words) > 1:
            self._outer += (words,)
            self._export(slurm_environment(words))

    def _export(self, values: Mapping[str, str]) -> None:
        self.values |= {name: (value,) for name, value in values.items()}
        self.exported |= values.keys()

    def run(self, command: Command) -> Truth:
        self.script.followed.setdefault(command.source, set()).update(command.spans)
        program = self.fields(command.words[:1])
        self.testing = program in (["["], ["test"])
        words = program + self.fields(command.words[1:])
        self.testing = False
        document = None if command.document is None else self.joined(command.document)
        if not words or words[0] in DECLARATIONS:
            self.declare(words, command.assignments)
            return True
        with ExitStack() as scopes:
            scopes.enter_context(self.assigned_for_a_command(command.assignments))
            output = scopes.enter_context(self.captured()) if command.output else []
            truth = self._do(words, document, command)
        if command.output and words[0] in ("cat", "echo", "printf"):
            self._write(self.joined(command.output), "".join(output), append=command.appends)
        elif words[0] == "tee" and document is not None:
            self._write(words[-1], document, append="-a" in words)
        return truth

    def _write(self, path: str, text: str, *, append: bool) -> None:
        before = self.script.files.get(path, unknown()) if append else ""
        self.spend(len(before) // 8)
        self.script.files[path] = before + text

    def _do(self, words: list[str], document: str | None, command: Command) -> Truth:
        match words:
            case [name, *arguments] if name in self.functions:
                with self.function_scope(arguments):
                    return self._nested(self.functions[name], command.line, returns=True)
            case ["eval", *texts]:
                return self._nested(" ".join(texts), command.line)
            case ["source" | ".", path, *arguments]:
                self._source(path, arguments, command.line)
            case ["exit", *_]:
                self._exits += not self.doubt
            case _ if (truth := self.builtin(words, document)) is not None:
                return truth
            case _:
                self._call(words, document, command)
                self._exits += words[0] == "exec" and len(words) > 1 and not self.doubt
                return unknown()
        return True

    def _text_of(self, path: str) -> str | None:
        return self.script.files[path] if path in self.script.files else self._include(path)

    def _source(self, path: str, arguments: list[str], line: int) -> None:
        if (text := self._text_of(path)) is None:
            self.script.unread.append(path)
            return
        outer = self.values["@"]
        self.values["@"] = tuple(arguments) or outer
        self._nested(text, line, name=path.rpartition("/")[2], returns=True)
        self.values["@"] = outer if arguments else self.values["@"]

    def _call(self, words: list[str], document: str | None, command: Command) -> None:
        """Record a program's start, and follow any shell code that it is handed."""
        self.started += 1
        self.write_output(unknown())
        environment = self.environment() | _set_by(words)
        own, code, arguments, name = self._inner_code(words, document)
        end = command.source, command.last_word_end
        place = self._outer, self._exits, end, code is not None
        self.script.calls.append(Call(command.line, words if name else own, self.doubt, environment, *place))
        in_place = words[0] in _EDITORS and any(word.startswith(("-i", "--in")) for word in words)
        if in_place or words[0] in _COPIERS:
            self.script.rewritten.append(words[-1])
        if command.output:
            self.script.rewritten.append(self.joined(command.output))
        if code is None:
            return
        outer, exits = self._outer, self._exits
        with self.subshell():
            self.values = environment | {"@": tuple(arguments)}
            self.exported = frozenset(environment)
            if own[:1] == ["sbatch"]:
                self.submit(own, code)
            else:
                self._outer += (own,)
            self._nested(code, command.line, name)
        self._outer, self._exits = outer, exits

    def _inner_code(
        self, words: list[str], document: str | None
    ) -> tuple[list[str], str | None, list[str], str | None]:
        """Split off the shell code that a command runs, as in `bash -c CODE` or `sbatch job.sh`.

        Returns the command's own words, the code (None if there is none), its arguments, and its file name.
        """
        in_shell = False
        for at, word in enumerate(words):
            in_shell = in_shell or word.rpartition("/")[2] in _SHELLS
            if word in _CODE_FLAGS or (in_shell and re.fullmatch(r"-[a-z]*c", word)):
                rest = words[at + 2 :]
                return words[:at] + rest, "".join(words[at + 1 : at + 2]), rest[1:] * in_shell, None
            if word.startswith(tuple(f"{flag}=" for flag in _CODE_FLAGS)):
                return words[:at] + words[at + 1 :], word.partition("=")[2], [], None
            if word.endswith(".py") and not word.endswith(_PYTHON_LAUNCHERS):
                break
        if words[0] in _REMOTE_SHELLS and " " in words[-1]:
            return words[:-1], words[-1], [], None
        if document and (in_shell or words[0] == "sbatch"):
            return words, document, [], None
        at = next((at for at, word in enumerate(words) if word.endswith(SCRIPT_SUFFIXES)), -1)
        if at >= 0 and words[0].rpartition("/")[2] in (words[at].rpartition("/")[2], *_SHELLS, *_STARTERS):
            return words[:at], self._text_of(words[at]), words[at + 1 :], words[at].rpartition("/")[2]
        return words, None, [], None

    def _nested(self, code: str | Node, line: int, name: str | None = None, returns: bool = False) -> Truth:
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
        try:
            with self.allowing(*["return"] * returns):
                return self.follow(code)
        except Jump as jump:
            if not (returns and jump.kind == "return"):
                raise
            return jump.truth
        finally:
            self._depth -= 1


def _set_by(words: list[str]) -> Values:
    """The variables that `env`, Slurm's --export, or docker's and mpirun's options pass on."""
    pairs: list[str] = []
    for before, word in zip(["", *words], words, strict=False):
        if word.startswith("--export="):
            pairs += word.removeprefix("--export=").split(",")
        elif before in ("env", "-e", "--env", "-x") or pairs[-1:] == [before]:
            pairs += [word] * ("=" in word)
    return {found[1]: (found[2],) for found in map(_SETTING.fullmatch, pairs) if found}
