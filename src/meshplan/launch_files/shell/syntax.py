"""The parts of a shell script."""

from __future__ import annotations

from dataclasses import dataclass, field

DECLARATIONS = ("export", "local", "declare", "readonly", "typeset")  # their arguments are assignments


@dataclass(frozen=True, slots=True)
class Text:
    value: str
    quoted: bool


@dataclass(frozen=True, slots=True)
class Variable:
    """`${name[index]<operator><operand>}`. The operator `length` stands for a leading #."""

    name: str
    quoted: bool
    index: str | None = None
    operator: str = ""
    operand: Word = ()


@dataclass(frozen=True, slots=True)
class Arithmetic:
    expression: Word
    quoted: bool


@dataclass(frozen=True, slots=True)
class Substitution:
    body: Block
    quoted: bool


Part = Text | Variable | Arithmetic | Substitution
Word = tuple[Part, ...]


@dataclass(frozen=True, slots=True)
class Assignment:
    name: str
    index: str | None
    append: bool
    is_array: bool
    words: tuple[Word, ...]


@dataclass(slots=True)
class Command:
    line: int
    assignments: list[Assignment] = field(default_factory=list)
    words: list[Word] = field(default_factory=list)
    output: Word | None = None  # the file after >
    appends: bool = False  # it is after >>
    document: Word | None = None  # a here-document, filled in when its line ends
    source: str = field(default="", repr=False)  # the text that it stands in
    spans: list[tuple[int, int]] = field(default_factory=list)  # its own, and its here-document's
    last_word_end: int = 0


@dataclass(frozen=True, slots=True)
class Chain:
    """Commands joined by && or ||."""

    first: Node
    rest: tuple[tuple[str, Node], ...]


@dataclass(frozen=True, slots=True)
class Pipeline:
    parts: tuple[Node, ...]


@dataclass(frozen=True, slots=True)
class Subshell:
    body: Node


@dataclass(frozen=True, slots=True)
class Not:
    body: Node


@dataclass(frozen=True, slots=True)
class If:
    condition: Node
    then: Block
    otherwise: Block


@dataclass(frozen=True, slots=True)
class While:
    condition: Node
    body: Block


@dataclass(frozen=True, slots=True)
class Case:
    subject: Word
    arms: tuple[tuple[tuple[Word, ...], Block], ...]


@dataclass(frozen=True, slots=True)
class For:
    name: str
    words: tuple[Word, ...]
    body: Block


@dataclass(frozen=True, slots=True)
class Function:
    name: str
    body: Node


@dataclass(frozen=True, slots=True)
class Block:
    nodes: tuple[Node, ...] = ()


Node = Command | Chain | Pipeline | Subshell | Not | If | While | Case | For | Function | Block
