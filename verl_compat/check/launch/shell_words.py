"""Follows a script without running it, to learn the words that each of its commands gets.

No condition is worked out, since users switch them. Each reading takes one branch, and keeps to what that implies.
"""

from __future__ import annotations

import re
from collections import Counter
from collections.abc import Callable, Hashable, Sequence
from functools import cache
from typing import TYPE_CHECKING, NamedTuple

from verl_compat.check.launch.shell_text import (
    MOST_WORDS,
    PASSED,
    UNSEEN,
    Expander,
    Piece,
    Text,
    Variables,
    Word,
    faults,
    joined,
    parse,
)

if TYPE_CHECKING:
    from tree_sitter import Node

_HOLDS_A_JOB = re.compile(r"(?:python|torchrun)\S*\s|\s-m\s+verl\.|\.(?:py|sh)\s")
_TEST = re.compile(r"""\[\[?\s+"?\$\{?(\w+)\}?"?\s+(==?|!=)\s+["']?([\w.-]+)["']?\s+\]\]?""")
_SHELLS = re.compile(r"(.*/)?((ba|z|da)?sh|sbatch)")
_PASSED_ON = Word.of([Piece(PASSED, -1, is_fixed=False)])
_DEEPEST = 8
_STEPS_PER_LETTER = 4
_MOST_READINGS = 48
_MOST_WAYS = 64
_PATIENCE = 3
_STATEMENTS = ("command", "variable_assignment", "for_statement")


class Reading(NamedTuple):
    #: Each command once, as the words that it gets.
    commands: list[list[Word]]
    #: The stretches of the file that are only said: comments, and what is printed.
    remarks: set[tuple[int, int]]
    #: Where the file did not parse, or had more ways through it than were followed.
    doubts: set[int]
    #: If it was asked for: each command in turn, and as one word each other use of a variable.
    trace: list[list[Word]]


def read(
    text: Text,
    open_script: Callable[[str], str | None] = lambda path: None,
    is_read_outside: Callable[[str], bool] | None = None,
) -> Reading:
    """``open_script`` gives the text of another script that this one names.

    ``is_read_outside`` asks for the trace. It says whether another program may read a variable.
    """
    shell = _Shell(cache(open_script), 10_000 + _STEPS_PER_LETTER * len(text.text), is_read_outside)
    shell.branches.read_all(lambda: shell.start(text))
    if is_read_outside and shell.branches.count:
        shell.trace_each_way(text)
    return Reading([list(words) for words in shell.commands], shell.remarks, shell.doubts, shell.trace)


def option(words: Sequence[str], *names: str) -> str | None:
    """The value of the last ``--name value`` or ``--name=value``."""
    found = None
    for word, following in zip(words, [*words[1:], None], strict=False):
        name, equals, value = word.partition("=")
        if name in names:
            found = value if equals else following
    return found


class _Branches:
    """Chooses the branches of each reading, so that a few readings enter them all."""

    def __init__(self) -> None:
        self._taken: Counter[tuple[Hashable, int]] = Counter()
        #: The branches that have been taken, and all those inside them too.
        self._done: set[tuple[Hashable, int]] = set()
        self._ends: set[tuple[Hashable, int]] = set()
        self._is_complete = True
        #: How often there was a choice.
        self.count = 0

    def read_all(self, read: Callable[[], object]) -> None:
        idle = 0
        for _ in range(_MOST_READINGS):
            before, self._is_complete = len(self._taken), True
            read()
            idle = idle + 1 if len(self._taken) == before else 0
            if self._is_complete or idle == _PATIENCE:
                break

    def take(self, place: Hashable, count: int, possible: Sequence[int], enter: Callable[[int], bool]) -> None:
        """Enters one of the ``count`` branches at ``place``. Earlier choices have left only those ``possible``.

        ``enter`` says whether the branch ends the script, and so hides all that follows.
        """
        branch = min(((place, n) for n in possible), key=lambda b: (b in self._ends, b in self._done, self._taken[b]))
        self._taken[branch] += 1
        self.count += 1
        outside, self._is_complete = self._is_complete, True
        ends = enter(branch[1])
        if self._is_complete:
            self._done.add(branch)
            self._ends |= {branch} if ends else set()
        self._is_complete = outside and not ends and all((place, n) in self._done for n in range(count))


class _EachWay(_Branches):
    """Takes every combination of branches. The count is left at zero unless there are too many."""

    def read_all(self, read: Callable[[], object]) -> None:
        self._way: list[int] = []
        for _ in range(_MOST_WAYS):
            #: At each choice of this reading, how many branches come after the one that was taken.
            self._left: list[int] = []
            read()
            if not any(self._left):
                return
            if 2 ** len(list(filter(None, self._left))) > _MOST_WAYS:
                break
            last = max(place for place, left in enumerate(self._left) if left)
            self._way[last:] = [self._way[last] + 1]
        self.count = _MOST_WAYS

    def take(self, place: Hashable, count: int, possible: Sequence[int], enter: Callable[[int], bool]) -> None:
        self._way += [0] * (len(self._way) == len(self._left))
        taken = self._way[len(self._left)]
        self._left.append(len(possible) - taken - 1)
        enter(possible[taken])


class _Expander(Expander):
    def __init__(self, text: Text, variables: Variables, shell: _Shell) -> None:
        super().__init__(text, variables, shell.output_of)
        self._note_use = shell.note_use

    def unseen(self, node: Node, mark: str = UNSEEN) -> Word:
        self._note_use(node)
        return super().unseen(node, mark)


class _Shell:
    def __init__(
        self, open_script: Callable[[str], str | None], steps: int, is_read_outside: Callable[[str], bool] | None
    ) -> None:
        self.trace: list[list[Word]] = []
        self._held: dict[Word, None] = {}
        self._is_piped = False
        self._is_read_outside, self._traces = is_read_outside, is_read_outside is not None
        self.commands: dict[tuple[Word, ...], None] = {}
        self.remarks: set[tuple[int, int]] = set()
        self.doubts: set[int] = set()
        self.branches = _Branches()
        self._open_script = open_script
        self._parse = cache(parse)
        self._steps = steps
        self._depth = 0
        self._variables: Variables = {}
        self._functions: dict[str, tuple[Text, Node]] = {}
        self._uncalled: set[str] = set()
        #: What the branches so far say of a variable: the one value that it has, or those that it has not.
        self._has: dict[str, str] = {}
        self._has_not: dict[str, set[str]] = {}
        #: Takes what is printed, inside `$(...)`. None where nothing does.
        self._output: list[Word | None] | None = None
        self._is_shown = True
        self._has_ended = False
        self._expander = _Expander(Text([]), self._variables, self)

    def start(self, text: Text) -> None:
        for table in (self._variables, self._functions, self._has, self._has_not):
            table.clear()
        self._variables["@"], self._has_ended = [_PASSED_ON], False
        self._script(text)
        # Another script may source this one, and call these.
        for name in sorted(self._uncalled):
            if name in self._functions and name in self._uncalled:
                self._call(*self._functions[name], [_PASSED_ON])

    def trace_each_way(self, text: Text) -> None:
        """One branch may use what another has set. With too many ways, all that a variable has held counts as used."""

        def start() -> None:
            self._steps = _STEPS_PER_LETTER * len(text.text) + 10_000
            self.start(text)

        self.branches = _EachWay()
        self.branches.read_all(start)
        for word in self._held if self.branches.count else ():
            self._note(word)

    def _script(self, text: Text, arguments: list[Word] | None = None) -> None:
        root = self._parse(text.text)
        for fault in faults(root):
            self._doubt(text, fault)
        self._call(text, root, arguments)

    def _doubt(self, text: Text, node: Node) -> None:
        start = max(min(node.start_byte, len(text.text) - 1), 0)
        self.doubts.update(piece.start for piece in text.cut(start, start + 1) if piece.start >= 0)

    def _call(self, text: Text, body: Node, arguments: list[Word] | None) -> None:
        if self._depth == _DEEPEST:
            return self._doubt(text, body)
        outer, own = self._expander, self._variables["@"]
        self._expander, self._depth = _Expander(text, self._variables, self), self._depth + 1
        self._variables["@"] = own if arguments is None else arguments
        self._held |= dict.fromkeys(arguments if arguments and self._traces else ())
        self._run(body)
        self._expander, self._depth = outer, self._depth - 1
        self._variables["@"] = self._variables["@"] if arguments is None else own
        return None

    def _run(self, node: Node) -> None:
        self._steps -= 1
        if self._steps < 0:
            return self._doubt(self._expander.text, node) if self._steps == -1 else None
        if self._has_ended and node.type != "comment":
            return None
        if handler := _HANDLERS.get(node.type):
            if node.type in _STATEMENTS:
                first = self._expander.text.cut(node.start_byte, node.start_byte + 1)
                self._expander.statement = first[0].start if first else -1
            return handler(self, node)
        return self._run_all(node.named_children)

    def _run_all(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            self._run(node)

    def note_use(self, node: Node) -> None:
        """What is done here is not followed, so the value of each variable that it names may matter."""
        if not self._traces:
            return
        written, arguments = self._expander.written(node), self._variables["@"]
        names = re.findall(r"[A-Za-z_]\w*", written) + ["@"] * bool(re.search(r"\$\{?[#!]?[@*#]", written))
        words = [word for name in names for word in self._variables.get(name, ())]
        words += [
            word for number in re.findall(r"\$\{?[#!]?(\d+)", written) for word in arguments[int(number) - 1 :][:1]
        ]
        # A value may be the name of another variable, as for `${!name}`.
        self._note(*words, *(other for word in words for other in self._variables.get(word.text, ())))

    def _note(self, *words: Word | None) -> None:
        note = [Word(-1, -1, "\n".join(word.text for word in words if word))]
        if self._traces and any(words) and self.trace[-1:] != [note]:
            self.trace.append(note)

    def _declare(self, node: Node) -> None:
        self._run_all(node.named_children)
        if re.match(r"\w+ +-\w*n", self._expander.written(node)):
            self.note_use(node)  # a second name for a variable

    def _remark(self, node: Node) -> None:
        pieces = self._expander.text.cut(node.start_byte, node.end_byte)
        self.remarks.update((piece.start, piece.start + len(piece.text)) for piece in pieces if piece.is_in_place)

    def _set(self, name: str, value: list[Word]) -> None:
        self._variables[name] = value
        self._held |= dict.fromkeys(value if self._traces else ())
        if self._is_read_outside and any("=" in word.text for word in value) and self._is_read_outside(name):
            self._note(*value)
        for known in (self._has, self._has_not):
            for subject in [subject for subject in known if name in re.findall(r"\w+", subject)]:
                del known[subject]

    def _assign(self, node: Node) -> None:
        expander, target, value = self._expander, node.children[0], node.child_by_field_name("value")
        name, _, index = expander.written(target).partition("[")
        old, appends = self._variables.get(name, []), node.children[1].type == "+="
        if value and value.type == "array":
            self._run_all([item for item in value.named_children if item.type == "comment"])
            items = old * appends + expander.words(value.named_children)
            return self._set(name, items if len(items) <= MOST_WORDS else [expander.unseen(node)])
        word = expander.value(value)
        if index and not index[:-1].isdecimal():
            self.note_use(target)
        place = int(index[:-1]) if index[:-1].isdecimal() else len(old) if index else 0
        if appends and place < len(old):
            word = Word.of(old[place].pieces + word.pieces)
        return self._set(name, [*old[:place], word, *old[place + 1 :]])

    def _define(self, node: Node) -> None:
        name, body = node.child_by_field_name("name"), node.child_by_field_name("body")
        if name and body:
            self._functions[self._expander.written(name)] = self._expander.text, body
            self._uncalled.add(self._expander.written(name))

    def _redirected(self, node: Node) -> None:
        body, given, more, later = node.child_by_field_name("body"), None, [], []
        redirects, was_shown = node.children_by_field_name("redirect"), self._is_shown
        for redirect in redirects:
            if redirect.type == "heredoc_redirect":
                redirects += redirect.children_by_field_name("redirect")
                more += redirect.children_by_field_name("argument")
                later += [child for child in redirect.named_children if child.type in ("pipeline", "command", "list")]
                given = redirect
            elif redirect.type == "file_redirect":
                # The grammar takes the arguments after a redirection for further files.
                more += redirect.children_by_field_name("destination")[1:]
                self.note_use(redirect)
                self._is_shown &= "&" in self._expander.written(redirect)
        self._is_shown &= not any(child.type == "pipeline" for child in later)
        while body and body.type in ("list", "pipeline"):
            was_piped, self._is_piped = self._is_piped, self._is_piped or body.type == "pipeline"
            self._run_all(body.named_children[:-1])
            self._is_piped = was_piped
            body = body.named_children[-1]
        if body and body.type == "command":
            self._expander.statement = next((p.start for p in self._expander.text.cut(*body.byte_range)), -1)
            self._command(body, more, given)
        elif body:
            self._run(body)
        self._is_shown = was_shown
        self._run_all(later)

    def _pipeline(self, node: Node) -> None:
        feeds_a_shell = _SHELLS.match(self._expander.written(node.named_children[-1]))
        was_shown, self._is_shown = self._is_shown, self._is_shown and not feeds_a_shell
        was_piped, self._is_piped = self._is_piped, self._is_piped or not feeds_a_shell
        self._run_all(node.named_children)
        self._is_shown, self._is_piped = was_shown, was_piped

    def _command(self, node: Node, more: Sequence[Node] = (), heredoc: Node | None = None) -> None:
        expander = self._expander
        for child in node.named_children:
            if child.type == "variable_assignment":
                self._run(child)
            elif child.type == "file_redirect":
                self.note_use(child)
        parts = [*node.children_by_field_name("name"), *node.children_by_field_name("argument"), *more]
        words, given = expander.words(parts), self._input(node, heredoc)
        name = words[0].text if words else ":"
        if name in ("echo", "printf", "cat", ":"):
            printed = given if name == "cat" else Word.of(joined(words[1:]))
            if self._is_piped or name == "cat" or (name == "printf" and "-v" in (word.text for word in words)):
                self._note(*words, given if self._is_piped else None)
            if self._output is not None:
                self._output.append(printed if name in ("cat", "echo") else None)
                self._note(printed if name == "printf" else None)
            elif self._is_shown:
                for said in filter(None, (node, heredoc)):
                    self._remark(said)
            elif printed and not self._maybe_script(printed):
                self._note(printed)
            return
        if self._output is not None:
            self._output.append(None)
        if not self._builtin(name, words, given, node):
            self._program(words, given)

    def _input(self, node: Node, heredoc: Node | None) -> Word | None:
        parts = {child.type: child for child in (heredoc or node).named_children}
        if "heredoc_body" in parts:
            is_raw = bool(re.search(r"""["'\\]""", self._expander.written(parts["heredoc_start"])))
            return self._expander.heredoc(parts["heredoc_body"], is_raw)
        string = parts.get("herestring_redirect")
        return self._expander.value(string.named_children[-1]) if string and string.named_children else None

    def _builtin(self, name: str, words: list[Word], given: Word | None, node: Node) -> bool:
        texts = [word.text for word in words]
        if name in ("read", "mapfile", "readarray"):
            is_one = given and (name != "read" or option(texts, "-d", "-rd") == "" or "\n" not in given.text)
            names = [text for text in texts[1:] if text.isidentifier()]
            for variable in names:
                self._set(variable, [given if given and is_one and len(names) == 1 else self._expander.unseen(node)])
            if given and len(names) == 1 and (name != "read" or any(re.fullmatch(r"-\w*a", text) for text in texts)):
                text, pattern = Text(given.pieces), r"\S+" if name == "read" else r"[^\r\n]+"
                items = (item.span() for item in re.finditer(pattern, given.text))
                self._set(names[0], [Word.of(text.cut(*span)) for span in items])
        elif name == "shift":
            count = int(texts[1]) if texts[1:] and texts[1].isdecimal() else 1
            kept = self._variables["@"]
            self._variables["@"] = kept[count:] or [word for word in kept if word.text == PASSED]
        elif name == "set" and "--" in texts:
            self._variables["@"] = words[texts.index("--") + 1 :]
        elif name == "eval":
            self._script(Text(joined(words[1:])))
        elif name in ("source", ".") and words[1:] and (taken := self._open_script(texts[1])) is not None:
            self._script(Text([Piece(taken, words[0].start, statement=self._expander.statement)]), words[2:] or None)
        else:
            return False
        return True

    def _program(self, words: list[Word], given: Word | None) -> None:
        name = words[0].text
        if name in self._functions and not name.startswith(("python", "torchrun")):
            self._uncalled.discard(name)
            return self._call(*self._functions[name], words[1:])
        for place, word in enumerate(words):
            is_started = place == 0 or any(_SHELLS.fullmatch(before.text) for before in words[:place][-8:])
            is_script = word.text.endswith((".sh", ".bash", ".slurm", ".sbatch")) and is_started
            if is_script and words[place + 1 :] and (text := self._open_script(word.text)) is not None:
                self._note(*words[:place])
                return self._apart(Text([Piece(text, -1)]), words[place + 1 :])
        others = [word for word in words[1:] if not self._maybe_script(word)]
        if len(others) == len(words) - 1:
            self.commands[tuple(words)] = None
            self.trace += [words] * self._traces
        else:
            self._note(*others)
        if given and ("python" in name or not self._maybe_script(given)):
            self._note(given)
        return None

    def _maybe_script(self, word: Word) -> bool:
        """Reads the text that `bash -c`, `ssh`, `sbatch` or the like is given."""
        if is_script := bool(_HOLDS_A_JOB.search(word.text)) and not re.match(r"[+~]*\w+\.[\w.]+=", word.text):
            flag = re.match(r"(--[\w-]+=)?", word.text)
            self._apart(Text(Text(word.pieces).cut(flag.end() if flag else 0, len(word.text))), [_PASSED_ON])
        return is_script

    def _apart(self, text: Text, arguments: list[Word]) -> None:
        """Reads a script that another process runs, so that what it sets does not stay."""
        variables, was_shown, self._is_shown = dict(self._variables), self._is_shown, True
        self._script(text, arguments)
        self._variables.clear()
        self._variables.update(variables)
        self._is_shown = was_shown

    def output_of(self, node: Node) -> list[Piece] | None:
        printed: list[Word | None] = []
        outer, self._output, statement = self._output, printed, self._expander.statement
        self._run_all(node.named_children)
        self._output, self._expander.statement = outer, statement
        if len(printed) != 1 or printed[0] is None:
            self._note(*printed)
            return None
        return Text(printed[0].pieces).cut(0, len(printed[0].text.rstrip("\r\n")))

    def _for(self, node: Node) -> None:
        variable, body = node.child_by_field_name("variable"), node.child_by_field_name("body")
        items = node.children_by_field_name("value")
        for word in self._expander.words(items) if items else self._variables["@"]:
            if variable and body:
                self._set(self._expander.written(variable), [_doubtful(word)])
                self._run(body)

    def _if(self, node: Node) -> None:
        clauses = [node, *(child for child in node.named_children if child.type in ("elif_clause", "else_clause"))]
        tests: list[tuple[str, bool, set[str]] | None] = []
        bodies = []
        for clause in clauses:
            kinds = [child.type for child in clause.children]
            then = kinds.index("then") if "then" in kinds else 0
            bodies.append([child for child in clause.children[then:] if child.is_named and child not in clauses])
            self._run_all(condition := [child for child in clause.children[:then] if child.is_named])
            tests.append(_test(self._expander.written(condition[0])) if len(condition) == 1 else None)
        if clauses[-1].type != "else_clause":
            tests, bodies = [*tests, None], [*bodies, []]
        self._choose(node, tests, bodies)

    def _case(self, node: Node) -> None:
        subject = node.child_by_field_name("value")
        self.note_use(subject or node)
        variable = re.fullmatch(r'"?\$\{?([A-Za-z_]\w*)\}?"?', self._expander.written(subject) if subject else "")
        self._run_all([child for child in node.named_children if child.type == "comment"])
        tests: list[tuple[str, bool, set[str]] | None] = []
        bodies = []
        for item in (child for child in node.named_children if child.type == "case_item"):
            patterns = item.children_by_field_name("value")
            names = {self._expander.written(pattern).strip("\"'") for pattern in patterns}
            is_plain = variable and all(re.fullmatch(r"[\w.-]+", name) for name in names)
            tests.append((variable[1], True, names) if variable and is_plain else None)
            bodies.append([child for child in item.named_children if child not in patterns])
        if bodies:
            self._choose(node, tests, bodies)

    def _choose(self, node: Node, tests: list[tuple[str, bool, set[str]] | None], bodies: list[list[Node]]) -> None:
        """Takes one of ``bodies``. A test says that a variable has, or has not, one of some values."""
        possible = []
        for branch, test in enumerate(tests):
            outcome = test and self._outcome(*test)
            possible += [branch] if outcome is not False else []
            if outcome:
                break

        def enter(branch: int) -> bool:
            for earlier, test in enumerate(tests[: branch + 1]):
                if test:
                    self._assume(test[0], test[1] == (earlier == branch), test[2])
            self._run_all(bodies[branch])
            # No job starts on this way, and one that we went on to would have a state that it never has.
            ends = any(re.match(r"exit\b", self._expander.written(last)) for last in bodies[branch][-1:])
            self._has_ended |= ends
            return ends

        if possible:
            self.branches.take((self._expander.text.text, node.start_byte), len(bodies), possible, enter)

    def _outcome(self, name: str, wanted: bool, values: set[str]) -> bool | None:
        if name in ("?true", "?false"):
            return (name == "?true") == wanted
        if name[0] == "?" and self._traces:
            return None  # A proof cannot count on it: the script may change what it tests.
        if name in self._has:
            return (self._has[name] in values) == wanted
        return not wanted if values <= self._has_not.get(name, set()) else None

    def _assume(self, name: str, is_among: bool, values: set[str]) -> None:
        now = self._variables.get(name, [_PASSED_ON])[:1] or [_PASSED_ON]
        if is_among and len(values) == 1:
            self._has[name] = min(values)
        elif not is_among:
            self._has_not.setdefault(name, set()).update(values)
        if (now[0].text in values) != is_among and (is_among or name in self._variables) and name[0] != "?":
            new = Word.of([Piece(min(values), -1, is_fixed=False)]) if is_among else _PASSED_ON
            # What was made of the variable had this value too.
            old = {piece.start for piece in now[0].pieces if piece.text and piece.start >= 0}
            for other, words in self._variables.items() if len(old) == 1 else ():
                self._variables[other] = [_replaced(word, min(old), new) for word in words]
            self._variables[name] = [new]

    def _list(self, node: Node) -> None:
        first, *rest = node.named_children
        self._run(first)
        if first.type != "test_command":
            return self._run_all(rest)
        test, is_and = _test(self._expander.written(first)), node.children[1].type == "&&"
        return self._choose(node, [test and (test[0], test[1] == is_and, test[2]), None], [rest, []])


def _test(condition: str) -> tuple[str, bool, set[str]] | None:
    """Any other condition stands for a variable of its own, named `?` and its text, so that it keeps its outcome."""
    if test := _TEST.fullmatch(condition):
        return test[1], test[2] != "!=", {test[3]}
    words = re.sub(r"""[]["'{}]""", "", condition).split()
    wanted = words[:1] != ["!"]
    words = words[not wanted :]
    if len(words) == 2 and words[0] == "-z":
        words[0], wanted = "-n", not wanted
    return None if re.search(r"\$\{?[\d#@*?(]", condition) else (f"?{' '.join(words)}", wanted, {""})


def _replaced(word: Word, start: int, new: Word) -> Word:
    pieces = [new.pieces[0] if piece.start == start and piece.text else piece for piece in word.pieces]
    return word if tuple(pieces) == word.pieces else Word.of(pieces, (word.start, word.end))


def _doubtful(word: Word) -> Word:
    return word._replace(pieces=tuple(piece._replace(is_fixed=False) for piece in word.pieces))


_HANDLERS: dict[str, Callable[[_Shell, Node], None]] = {
    "case_statement": _Shell._case,
    "command": _Shell._command,
    "comment": _Shell._remark,
    "declaration_command": _Shell._declare,
    "for_statement": _Shell._for,
    **dict.fromkeys(("expansion", "simple_expansion", "unset_command"), _Shell.note_use),
    "function_definition": _Shell._define,
    "if_statement": _Shell._if,
    "list": _Shell._list,
    "pipeline": _Shell._pipeline,
    "redirected_statement": _Shell._redirected,
    "variable_assignment": _Shell._assign,
}
