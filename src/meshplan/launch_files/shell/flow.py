"""A script's branches, loops and subshells. A branch that cannot be decided is followed both ways."""

import re
from abc import abstractmethod
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from itertools import takewhile

from meshplan.launch_files.shell import syntax
from meshplan.launch_files.shell.arithmetic import Truth, calculate, combined, matches, negated
from meshplan.launch_files.shell.syntax import Block, Command, Node
from meshplan.launch_files.shell.unknown import unknown, unknown_parts
from meshplan.launch_files.shell.variables import STEP, Values, Variables

MAX_ROUNDS = 64  # of a loop
_EXPANDS_FURTHER = re.compile(r"[\0*?]|\{.*(\.\.|,)")  # unknown, a pattern of file names, or braces
_BC = [(syntax.Text("bc", quoted=False),)]


class Jump(Exception):
    """`return`, `break` or `continue`, and the status that it leaves."""

    def __init__(self, kind: str, truth: Truth = True) -> None:
        self.kind, self.truth = kind, truth


def _either(one: tuple[str, ...], other: tuple[str, ...], doubt: str) -> tuple[str, ...]:
    """A variable after a branch that cannot be decided: the words both sides share, then the rest, marked."""
    is_array = max(len(one), len(other)) > 1
    sides = [list(side) if is_array else " ".join(side).split() for side in (one, other)]
    agreed = [word for word, _ in takewhile(lambda pair: pair[0] == pair[1], zip(*sides, strict=False))]
    words = agreed + [word + doubt for side in sides for word in side[len(agreed) :]]
    return tuple(words) if is_array else (" ".join(words),)


class Flow(Variables):
    def __init__(self, name: str, pinned: Mapping[str, str]) -> None:
        super().__init__(name, pinned)
        self.functions: dict[str, Node] = {}
        self._output: list[str] = []  # what the commands have printed, for $(...) and pipes
        self.doubt = ""  # the unknown values that decide whether this point is reached
        self.started = 0  # programs so far
        self._jumps: frozenset[str] = frozenset()  # those that have somewhere to go
        self._undecided = False  # within a branch that a jump from here would leave
        self._maybe_jumped: dict[str, str] = {}  # by kind, what decides whether it was taken

    @abstractmethod
    def run(self, command: Command) -> Truth:
        """Do what one command does to the variables."""

    @contextmanager
    def subshell(self) -> Iterator[Values]:
        """Gives the subshell's variables, which end with it."""
        self.spend(len(self.values) // 4)
        before = self.values, self.exported
        self.values = dict(self.values)
        with suppress(Jump):
            yield self.values
        self.values, self.exported = before

    @contextmanager
    def allowing(self, *jumps: str) -> Iterator[None]:
        outer = self._jumps, self._undecided
        if jumps:
            self._jumps, self._undecided = self._jumps | set(jumps), False
        try:
            yield
        finally:
            self._jumps, self._undecided = outer
            self._maybe_jumped = {kind: why for kind, why in self._maybe_jumped.items() if kind not in jumps}

    def jump(self, kind: str, status: Truth) -> None:
        """Take a `return`, `break` or `continue`.

        In a branch that cannot be decided, the commands after it may or may not run. A `return 1` there is
        taken for an error check that passes.
        """
        if kind in self._jumps and not self._undecided:
            raise Jump(kind, status)
        if kind in self._jumps and status is True:
            self._maybe_jumped[kind] = self.doubt

    def write_output(self, text: str) -> None:
        self.spend(len(text) // 8)
        self._output.append(text)

    @contextmanager
    def captured(self) -> Iterator[list[str]]:
        """Collects what the commands inside print, so that it does not reach the output around them."""
        outer, self._output = self._output, []
        try:
            yield self._output
        finally:
            self._output = outer

    def output_of(self, body: Block) -> str:
        outer, self.testing = self.testing, False
        with self.captured() as output, self.subshell():
            self.follow(body)
        self.testing = outer
        return "".join(output).rstrip("\n")

    def follow(self, node: Node) -> Truth:
        self.spend(4 * STEP)
        truth: Truth = True
        match node:
            case Command():
                truth = self.run(node)
            case Block():
                truth = self._block(node)
            case syntax.Subshell():
                with self.subshell():
                    truth = self.follow(node.body)
            case syntax.Not():
                truth = negated(self.follow(node.body))
            case syntax.Chain():
                truth = self._chain(node)
            case syntax.Pipeline():
                truth = self._pipeline(node)
            case syntax.If():
                truth = self._branch(self.follow(node.condition), node.then, node.otherwise)
            case syntax.While():
                self._while(node)
            case syntax.Case():
                self._case(node)
            case syntax.For():
                self._for(node)
            case syntax.Function():
                self.functions[node.name] = node.body
        return truth

    def _block(self, block: Block) -> Truth:
        truth: Truth = True
        for at, node in enumerate(block.nodes):
            if self._maybe_jumped:
                pending, self._maybe_jumped = self._maybe_jumped, {}
                truth = self._branch(unknown_parts(*pending.values()), Block(block.nodes[at:]), Block())
                self._maybe_jumped |= pending
                break
            truth = self.follow(node)
        return truth

    def _branch(self, truth: Truth, then: Node, otherwise: Node) -> Truth:
        if isinstance(truth, bool):
            return self.follow(then if truth else otherwise)
        outer = self.doubt, self._undecided
        self.doubt, self._undecided, exported = unknown_parts(self.doubt, truth), True, self.exported
        sides, jumped = [], self._maybe_jumped
        for body in (then, otherwise):
            self._maybe_jumped = {}
            with self.captured() as output, self.subshell() as values:
                self.follow(body)
                exported |= self.exported
            if output:
                self.write_output(truth)
            sides.append(values)
            jumped |= self._maybe_jumped
        (self.doubt, self._undecided), (one, other) = outer, sides
        self.exported, self._maybe_jumped = exported, jumped
        self.spend(2 * len(one))
        for name in one | other:
            if one.get(name) == other.get(name):
                self.values[name] = one[name]
            else:
                self.assign(name, _either(one.get(name, ()), other.get(name, ()), truth))
                self.spend(sum(map(len, self.values[name])))
        return truth

    def _chain(self, chain: syntax.Chain) -> Truth:
        truth = self.follow(chain.first)
        for joiner, node in chain.rest:
            following = self._branch(truth if joiner == "&&" else negated(truth), node, Block())
            skipped = truth is (joiner == "||")
            truth = truth if skipped else combined([truth, following], decisive=joiner == "||")
        return truth

    def _pipeline(self, pipeline: syntax.Pipeline) -> Truth:
        """Each part runs in a subshell. Of the programs that read a pipe, only the calculator bc is known."""
        truth: Truth = True
        piped = ""
        for node in pipeline.parts:
            with self.captured() as output, self.subshell():
                truth = self.follow(node)
            is_bc = isinstance(node, Command) and node.words == _BC
            piped = calculate(piped.replace("^", "**"), lambda name: unknown()) if is_bc else "".join(output)
        self.write_output(piped)
        return truth

    def _round(self, body: Block) -> bool:
        """Follow one round of a loop. Returns whether the loop goes on."""
        try:
            with self.allowing("break", "continue"):
                self.follow(body)
        except Jump as jump:
            if jump.kind == "return":
                raise
            return jump.kind == "continue"
        return True

    def _for(self, loop: syntax.For) -> None:
        values = self.fields(loop.words)
        if loop.name in self.pinned:
            self._round(loop.body)
        elif len(values) > MAX_ROUNDS or any(_EXPANDS_FURTHER.search(value[:200]) for value in values):
            self.assign(loop.name, (unknown(loop.name),))
            self._branch(unknown(loop.name), loop.body, Block())
        else:
            outer = self.doubt
            self.doubt = unknown_parts(outer, unknown(loop.name) * (len(values) > 1))  # which round is meant
            try:
                for value in values:
                    self.assign(loop.name, (value,))
                    if not self._round(loop.body):
                        break
            finally:
                self.doubt = outer

    def _while(self, loop: syntax.While) -> None:
        """A loop that starts programs and consumes no argument only waits or retries: one round is read."""
        for _ in range(MAX_ROUNDS):
            started, waiting = self.started, len(self.values["@"])
            truth = self.follow(loop.condition)
            if truth is not True:
                self._branch(truth, loop.body, Block())
                return
            if not self._round(loop.body) or (self.started > started and len(self.values["@"]) >= waiting):
                return
        self._branch(unknown(), loop.body, Block())

    def _case(self, case: syntax.Case) -> None:
        subject = self.joined(case.subject)
        rest = Block()
        for patterns, body in reversed(case.arms):
            truth = combined([matches(subject, self.joined(each)) for each in patterns], decisive=True)
            if isinstance(truth, bool):
                rest = body if truth else rest
            else:
                undecided = Command(0, words=[(syntax.Text(word, quoted=True),) for word in ("test", truth)])
                rest = Block((syntax.If(undecided, body, rest),))
        self.follow(rest)
