"""Parsing a shell command into simple commands and words, with tree-sitter. Nothing is run."""

import glob
import re
from collections.abc import Iterator
from functools import cache, lru_cache
from posixpath import normpath

import tree_sitter_bash
from msgspec.structs import replace
from tree_sitter import Language, Node, Parser

from quire.core.records import Record

_KNOWN_EXPANSIONS = {"$HOME": "~", "${HOME}": "~", "$PWD": ".", "${PWD}": ".", "$(pwd)": "."}

_WRITING = frozenset({">", ">>", ">|", "&>", "&>>", ">&"})
_NESTING = frozenset({"command_substitution", "process_substitution", "function_definition"})
_MAX_DEPTH = 100
_MAX_NODES = 50_000


class Word(Record, frozen=True):
    """A shell word, as far as it is known. `text` has no quotes, and keeps expansions as written.

    `pattern` is a glob for the paths that it could name, or None if only the shell can tell.
    """

    text: str
    pattern: str | None

    @property
    def value(self) -> str | None:
        """What the program receives, if that is certain."""
        return self.text if self.pattern == glob.escape(self.text) else None


def literal_word(text: str) -> Word:
    return Word(text, glob.escape(text))


def is_device(path: str) -> bool:
    """Tell whether a path is a device. What lies deeper, as in /dev/shm, is an ordinary file."""
    return bool(re.fullmatch(r"/dev/(fd/|pts/)?[^/]+", normalise_path(path)))


def normalise_path(path: str) -> str:
    return normpath(re.sub("^/+", "/", path))


def text_of(node: Node) -> str:
    return (node.text or b"").decode(errors="replace")


def word_of(node: Node) -> Word:
    text = text_of(node)
    match node.type:
        case "word" | "number" if not node.named_children:
            escaped = re.sub(r"\\(.)", lambda found: glob.escape(found[1]), text)
            return Word(re.sub(r"\\(.)", r"\1", text), escaped)
        case "raw_string":
            return literal_word(text[1:-1])
        case "string" if all(child.type == "string_content" for child in node.named_children):
            return literal_word(_unescape(text[1:-1]))
        case "string_content":
            return literal_word(_unescape(text))
        case "string":
            return _join_words([word_of(child) for child in node.children if child.type != '"'])
        case "command_name" | "concatenation":
            whole = _join_words(list(map(word_of, node.children)))
            bare = "".join(text_of(child) for child in node.children if child.type == "word")
            return Word(whole.text, None) if re.search(r"\{.*(,|\.\.).*\}", bare) else whole
        case _:
            return Word(text, _KNOWN_EXPANSIONS.get(text))


def _unescape(text: str) -> str:
    return re.sub(r'\\([$`"\\])', r"\1", text)


def _join_words(pieces: list[Word]) -> Word:
    patterns = [piece.pattern for piece in pieces if piece.pattern is not None]
    text = "".join(piece.text for piece in pieces)
    return Word(text, "".join(patterns) if len(patterns) == len(pieces) else None)


class Redirect(Record, frozen=True):
    """A file that the shell opens for a command."""

    operator: str
    target: Word
    descriptor: str = ""

    @property
    def writes(self) -> bool:
        return self.operator in _WRITING


class SimpleCommand(Record, frozen=True):
    """One simple command."""

    words: tuple[Word, ...] = ()
    assigns: tuple[tuple[str, str], ...] = ()
    """The name of each variable that it sets, and the text of the value."""
    redirects: tuple[Redirect, ...] = ()
    after: str = ""
    """The operator between it and the part before, such as `|` or `&&`."""
    here: str = ""
    """The text of its here-document."""
    subshells: tuple[int, ...] = ()
    """Where each subshell that it is in starts, from the outermost."""
    within: str = ""
    """`$` in a substitution, or the name of the function whose body it is in."""

    @property
    def piped(self) -> bool:
        return self.after in ("|", "|&")


class Script(Record, frozen=True):
    """A command's parts in order. If there is any uncertainty, the shell may run more."""

    parts: tuple[SimpleCommand, ...]
    uncertainty: str | None
    is_linear: bool
    """It has no loop, branch, negation or background job."""


@lru_cache(maxsize=8)  # the policy, the checks and the working set each ask about a command
def parse_script(command: str) -> Script:
    reader = _ScriptReader()
    root = _parser().parse(command.encode(errors="replace")).root_node
    if root.has_error:
        reader.uncertainty = "it does not parse"
    elif re.search(r"\S\\\n\S", command):  # the shell joins what the grammar keeps apart
        reader.uncertainty = "a word is split over two lines"
    return Script(tuple(reader.parts(root, _MAX_DEPTH)), reader.uncertainty, reader.is_linear)


class PlacedCommand(Record, frozen=True):
    """A simple command, and its place in a script in bytes. `statement` has its redirections."""

    words: tuple[Word, ...]
    word_starts: tuple[int, ...]
    start: int
    end: int
    statement: str
    is_background: bool

    @property
    def texts(self) -> list[str]:
        return [word.text for word in self.words]


def placed_commands(script: bytes) -> list[PlacedCommand]:
    """List the simple commands by where their programs are named, leaving out functions' bodies."""
    root = _parser().parse(script).root_node
    pending = [] if root.has_error or root.descendant_count > _MAX_NODES else [root]
    found = []
    while pending:
        node = pending.pop()
        if node.type != "function_definition":
            pending += node.named_children
        if node.type == "command" and (name := node.child_by_field_name("name")):
            words = [name, *node.children_by_field_name("argument")]
            outer = node
            while outer.parent and outer.parent.end_byte == node.end_byte:
                outer = outer.parent
            is_redirected = outer.parent and outer.parent.type == "redirected_statement"
            end = outer.parent.end_byte if outer.parent and is_redirected else node.end_byte
            found.append(
                PlacedCommand(
                    tuple(map(word_of, words)),
                    tuple(word.start_byte for word in words),
                    node.start_byte,
                    node.end_byte,
                    script[node.start_byte : end].decode(errors="replace"),
                    _is_background(node),
                )
            )
    return sorted(found, key=lambda command: command.word_starts[0])


def _is_background(node: Node | None) -> bool:
    while node and not (node.next_sibling and node.next_sibling.type == "&"):
        node = node.parent
    return node is not None


@cache
def _parser() -> Parser:
    return Parser(Language(tree_sitter_bash.language()))


class _ScriptReader:
    def __init__(self) -> None:
        self.uncertainty: str | None = None
        self.is_linear = True
        self._nodes_left = _MAX_NODES

    def parts(self, node: Node, depth: int) -> list[SimpleCommand]:
        self._nodes_left -= 1
        if depth == 0 or self._nodes_left < 0:
            self.uncertainty = "it is too long or too deeply nested"
            return []
        self._check_hidden_commands(node)
        redirects = list(_redirects(node))
        parts = self._parse_sequence([c for c in node.children if c not in redirects], depth)
        if node.type == "subshell" or node.type in _NESTING:
            parts = [replace(p, subshells=(node.start_byte, *p.subshells)) for p in parts]
        if node.type in _NESTING:
            name = node.child_by_field_name("name")
            return [replace(part, within=text_of(name) if name else "$") for part in parts]
        if own := _simple_command(node):
            parts.append(own)
        following: list[SimpleCommand] = []
        for redirect in redirects:
            last = parts.pop() if parts else SimpleCommand()
            parts.append(_apply_redirect(last, redirect))
            # Substitutions are in there, and after a here-document the rest of its line too.
            inner = [child for child in redirect.children if child not in redirects]
            following += self._parse_sequence(inner, depth)
        return parts + following

    def _parse_sequence(self, nodes: list[Node], depth: int) -> list[SimpleCommand]:
        parts: list[SimpleCommand] = []
        operator = ""
        for node in nodes:
            if not node.is_named:
                operator = node.type
                self.is_linear &= operator not in ("&", "!", "do", "then", "case")
                continue
            inner = self.parts(node, depth - 1)
            first = next((at for at, part in enumerate(inner) if not part.within), None)
            if first is not None and operator in ("|", "|&", "&&", "||"):
                inner[first] = replace(inner[first], after=operator)
            parts += inner
            operator = ""
        return parts

    def _check_hidden_commands(self, node: Node) -> None:
        """Notice the substitutions that the grammar passes over in silence."""
        if node.type == "heredoc_body" and node.parent:
            starts = (text_of(c) for c in node.parent.children if c.type == "heredoc_start")
            if set(next(starts, "")) & set("'\"\\"):
                return
        elif node.type != "expansion":
            return
        plain = re.sub(r"\\.", "", text_of(node))
        found = sum(child.type == "command_substitution" for child in node.children)
        if "`" in plain or len(re.findall(r"\$\((?!\()", plain)) > found:
            self.uncertainty = "a here-document or ${…} holds a command"


def _simple_command(node: Node) -> SimpleCommand | None:
    assignments = [node] if node.type == "variable_assignment" else node.named_children
    assigns = tuple(_parse_assignment(n) for n in assignments if n.type == "variable_assignment")
    if node.type == "command":
        words = [*node.children_by_field_name("name"), *node.children_by_field_name("argument")]
        return SimpleCommand(tuple(map(word_of, words)), assigns)
    stands_alone = node.parent is not None and node.parent.type != "command"
    is_assignment = node.type == "variable_assignment" and stands_alone
    return SimpleCommand(assigns=assigns) if is_assignment else None


def _parse_assignment(assignment: Node) -> tuple[str, str]:
    value = assignment.child_by_field_name("value")
    return text_of(assignment.children[0]), word_of(value).text if value else ""


def _redirects(node: Node) -> Iterator[Node]:
    for child in node.named_children:
        if child.type.endswith("_redirect"):
            yield child
            yield from _redirects(child)


def _apply_redirect(part: SimpleCommand, redirect: Node) -> SimpleCommand:
    if redirect.type == "herestring_redirect":
        return replace(part, here=word_of(redirect.children[-1]).text)
    if redirect.type == "heredoc_redirect":
        bodies = (text_of(child) for child in redirect.children if child.type == "heredoc_body")
        more = tuple(map(word_of, redirect.children_by_field_name("argument")))
        return replace(part, here=next(bodies, ""), words=part.words + more)
    operator = next((child.type for child in redirect.children if not child.is_named), "")
    # The grammar takes every word that follows a redirection for another destination.
    words = tuple(map(word_of, redirect.children_by_field_name("destination")))
    if not words or operator.endswith("-"):
        return replace(part, words=part.words + words)
    descriptor = redirect.child_by_field_name("descriptor")
    is_copy = operator.endswith("&") and words[0].text.isdigit()
    opened = Redirect(operator, words[0], text_of(descriptor) if descriptor else "")
    redirects = part.redirects if is_copy else (*part.redirects, opened)
    return replace(part, words=part.words + words[1:], redirects=redirects)
