"""Words to commands, conditions, loops and functions."""

import re
from dataclasses import replace

from meshplan.errors import shown
from meshplan.launch_files.shell import syntax
from meshplan.launch_files.shell.scanner import Scanner
from meshplan.launch_files.shell.syntax import Block, Command, Node, Text, Word

_KEYWORD = re.compile(
    r"(if|then|elif|else|fi|while|until|for|in|do|done|case|esac|function|\[\[|\]\]|[{}!])(?=[\s;&|()<>`]|\Z)"
)
_ASSIGNMENT = re.compile(r"([A-Za-z_]\w*)(?:\[([^\]\n]{1,100})\])?(\+?)=", re.ASCII)
_FUNCTION = re.compile(r"(?:function[ \t]+([\w.:-]+)(?:[ \t]*\(\))?|([\w.:-]+)[ \t]*\([ \t]*\))")
_REDIRECTION = re.compile(r"\d{0,2}(<<<|<<-?|&>>?|>>|>[&|]?|<[&>]?)(?!\()")
_JOINER = re.compile(r"&&|\|\|")
_PIPE = re.compile(r"\|(?!\|)&?")
_ARM_END = re.compile(r";;&?|;&")
_SEPARATOR = re.compile(r";(?![;&])|&")
_TEST_OPERATOR = re.compile(r"&&|\|\||[<>()|]")
_DECLARATIONS = [(Text(name, quoted=False),) for name in syntax.DECLARATIONS]


def parse(text: str, name: str, depth: int = 0) -> Block:
    return _Parser(text, name, depth).block("")[0]


class _Parser(Scanner):
    def __init__(self, text: str, name: str, depth: int) -> None:
        super().__init__(text, name, depth)
        self._documents: list[tuple[Command, Word]] = []

    def substitution(self, closer: str) -> Block:
        outer, self.closer = self.closer, closer
        body, _ = self.block(closer)
        self.closer = outer
        return body

    def block(self, *closers: str) -> tuple[Block, str]:
        """The commands up to one of the closers, and which it was. An empty closer is the end of the text."""
        start, nodes = self.at, []
        with self.nested():
            while (closer := self._closing(closers)) is None:
                if not self.peek():
                    raise self.error(f"the closing {closers[-1]} is missing. Add it.", start)
                node = self._chain()
                self.skip_blanks()
                separator = self.match(_SEPARATOR)
                nodes.append(syntax.Subshell(node) if separator and separator[0] == "&" else node)
        return Block(tuple(nodes)), closer

    def _closing(self, closers: tuple[str, ...]) -> str | None:
        self._skip_lines()
        if ";;" in closers and self.match(_ARM_END):
            return ";;"
        keyword = _KEYWORD.match(self.text, self.at)
        here = keyword[1] if keyword else self.peek()
        return here if here in closers and self.take(here) else None

    def _skip_lines(self) -> None:
        self.skip_blanks()
        while self.take("\n"):
            self._read_documents()
            self.skip_blanks()

    def _read_documents(self) -> None:
        for command, delimiter in self._documents:
            texts = [part for part in delimiter if isinstance(part, Text)]
            marker = re.escape("".join(part.value for part in texts))
            end = re.compile(rf"^[ \t]*{marker}[ \t]*$", re.MULTILINE).search(self.text, self.at)
            body = self.text[self.at : end.start() if end else None]
            command.spans.append((self.at, self.at + len(body)))
            self.at = end.end() if end else len(self.text)
            if any(part.quoted for part in texts):
                command.document = (Text(body, quoted=True),)
            else:
                command.document = _Parser(body, self.name, self.depth).until("", quoted=True)
        self._documents = []

    def _keyword(self, name: str) -> bool:
        self._skip_lines()
        found = _KEYWORD.match(self.text, self.at)
        return bool(found and found[1] == name and self.take(name))

    def _expect(self, name: str) -> None:
        if not self._keyword(name):
            raise self.error(f"{name} is missing here. Add it.")

    def _chain(self) -> Node:
        first, rest = self._pipeline(), []
        while joiner := self.match(_JOINER):
            self._skip_lines()
            rest.append((joiner[0], self._pipeline()))
        return syntax.Chain(first, tuple(rest)) if rest else first

    def _pipeline(self) -> Node:
        nodes = [self._statement()]
        self.skip_blanks()
        while self.match(_PIPE):
            self._skip_lines()
            nodes.append(self._statement())
            self.skip_blanks()
        return syntax.Pipeline(tuple(nodes)) if len(nodes) > 1 else nodes[0]

    def _statement(self) -> Node:
        start, node = self.at, self._compound()
        command = self._command(Command(self.line(start), source=self.text))
        command.spans.insert(0, (start, self.at))
        if self.at == start:
            found = shown(self.text[start : start + 20].partition("\n")[0])
            raise self.error(f"a command cannot start with {found}. Check that this is a shell script.")
        return node or command  # after a compound statement there are only redirections

    def _compound(self) -> Node | None:
        line = self.line()
        if function := self.match(_FUNCTION):
            self._skip_lines()
            with self.nested():
                return syntax.Function(function[1] or function[2], self._statement())
        if self.take("(("):
            return Command(line, words=[(Text("let", quoted=False),), self.until("))", quoted=True)])
        if self.take("("):
            return syntax.Subshell(self.block(")")[0])
        keyword = self.match(_KEYWORD)
        if keyword is None:
            return None
        with self.nested():
            match keyword[1]:
                case "{":
                    return self.block("}")[0]
                case "!":
                    self.skip_blanks()
                    return syntax.Not(self._statement())
                case "[[":
                    return self._test(line)
                case "if":
                    return self._if()
                case "while" | "until":
                    test = self.block("do")[0]
                    condition = test if keyword[1] == "while" else syntax.Not(test)
                    return syntax.While(condition, self.block("done")[0])
                case "for":
                    return self._for()
                case "case":
                    return self._case()
        raise self.error(f"this {keyword[1]} belongs to nothing. Check the lines above it.")

    def _if(self) -> Node:
        branches, closer = [], "elif"
        while closer == "elif":
            condition = self.block("then")[0]
            then, closer = self.block("elif", "else", "fi")
            branches.append((condition, then))
        result = self.block("fi")[0] if closer == "else" else Block()
        for condition, then in reversed(branches):
            result = Block((syntax.If(condition, then, result),))
        return result

    def _words(self) -> tuple[Word, ...]:
        words = []
        self.skip_blanks()
        while word := self.word():
            words.append(word)
            self.skip_blanks()
        return tuple(words)

    def _for(self) -> Node:
        self.skip_blanks()
        words: tuple[Word, ...]
        if self.take("(("):
            self.until("))", quoted=True)
            name, words = "", ((syntax.Variable("?", quoted=True),),)  # an unknown number of rounds
        else:
            name = "".join(part.value for part in self.word() if isinstance(part, Text))
            words = self._words() if self._keyword("in") else ((syntax.Variable("@", quoted=True),),)
        self.skip_blanks()
        self.take(";")
        self._expect("do")
        return syntax.For(name, words, self.block("done")[0])

    def _case(self) -> Node:
        self.skip_blanks()
        subject, arms, closer = self.word(), [], ";;"
        self._expect("in")
        while closer == ";;" and not self._keyword("esac"):
            self.take("(")
            patterns = self._words()
            while self.take("|"):
                patterns += self._words()
            if not self.take(")"):
                raise self.error("a case pattern should end with ). Add it, or the closing esac.")
            body, closer = self.block(";;", "esac")
            arms.append((patterns, body))
        return syntax.Case(subject, tuple(arms))

    def _test(self, line: int) -> Node:
        start, words = self.at, list[Word]([(Text("test", quoted=False),)])
        while not self._keyword("]]"):
            operator = self.match(_TEST_OPERATOR)
            word = (Text(operator[0], quoted=True),) if operator else self.word()
            if not word:
                raise self.error("the closing ]] is missing. Add it.", start)
            words.append(tuple(replace(part, quoted=True) for part in word))  # [[ never splits words
        return Command(line, words=words)

    def _command(self, command: Command) -> Command:
        while True:
            self.skip_blanks()
            assignable = not command.words or command.words[0] in _DECLARATIONS
            if redirection := self.match(_REDIRECTION):
                self._redirect(command, redirection[0].removeprefix("1"), redirection[1])
            elif self.take("<(") or self.take(">("):
                command.words.append((syntax.Substitution(self.substitution(")"), quoted=True),))
            elif assignable and (assignment := self.match(_ASSIGNMENT)):
                command.assignments.append(self._assignment(*assignment.groups()))
            elif word := self.word():
                command.words.append(word)
                command.last_word_end = self.at
            else:
                return command

    def _redirect(self, command: Command, written: str, operator: str) -> None:
        self.skip_blanks()
        target = self.word()
        if operator in ("<<", "<<-"):
            self._documents.append((command, target))
        elif operator == "<<<":
            command.document = target
        elif written in (">", ">|", ">>", ">&", "&>", "&>>"):
            command.output, command.appends = target, written.endswith(">>")

    def _assignment(self, name: str, index: str | None, plus: str) -> syntax.Assignment:
        start = self.at
        if not self.take("("):
            return syntax.Assignment(name, index, bool(plus), False, (self.word(),))
        words: list[Word] = []
        while self._closing((")",)) is None:
            if not (more := self._words()):
                raise self.error(f"the array {name} has no closing ). Add it.", start)
            words += more
        return syntax.Assignment(name, None, bool(plus), True, tuple(words))
