"""Finding where a call may begin in a reply. Text that only quotes a call is passed over."""

import re
from collections.abc import Iterable
from functools import cached_property
from typing import Literal

from quire.core.model import Prompt
from quire.core.schema import Schema

_PATCH: Schema = {"properties": {"patch": {}, "input": {}, "patchText": {}}}

MARKERS = (
    "<tool_call>",
    "<function=",
    "[TOOL_CALLS]",
    "<|python_tag|>",
    "<|tool_call>",
    "<|tool_calls_section_begin|>",
    "<|tool_call_begin|>",
    *(f"<{bar}DSML{bar}" for bar in ("｜", "｜｜", "|", "||")),
    *(
        f"{end}{header} to="
        for end in ("", "<|end|>")
        for channel in ("<|channel|>commentary", "<|channel|>analysis")
        for header in (channel, f"<|start|>assistant{channel}", "<|start|>assistant")
    ),
)

_LEAD_IN = 300  # the most characters before a call that has no marker
_LOOK_AHEAD = 60  # enough for a fence, a bracket and the first key
_LONGEST_RUN = 16

# Patterns are compiled when first used.
_MARKUP = rf"[\n<>\[{{]|`{{1,{_LONGEST_RUN}}}|~{{1,{_LONGEST_RUN}}}"
_JSON = r'(```(json|tool_call|tool_code)?\s*)?(\[\s*)?\{\s*"(name|arguments|parameters|type)"'
_INTENT = r"(?i)\b(let me|let['’]s|let us|(i|we)(['’]ll| will| need to|( am|['’]m) going to))\b"
_SHOWING = "show|illustrate|demonstrate|explain"
_DISPLAY = rf"(?i)\b({_SHOWING}|syntax|for (example|instance))\b"
_HEDGE = rf"{_DISPLAY}|\b(examples?|format|would|could|if|you|not|never|avoid)\b|n['’]t\b|\?"
_EXAMPLE = (
    rf"{_INTENT} (now )?({_SHOWING})\b|\be\.g\.|\blooks? like\W*\Z"
    r"|\b(for (example|instance)|an example|such as|here(['’]s| is) how|do not run"
    r"|(would|could|might) (be|call|send|write|emit|use))\b"
)
_PERHAPS_EXAMPLE = (
    rf"{_DISPLAY}|\blooks? like\W*\Z|\b(examples?|format|like (this|so)|you can|contains|says"
    r"|never|avoid|do not|don['’]t)\b"
)
_DISCLAIMER = r"(?i)\b(looks? like|example|(not|never) (run|execute))|n['’]t (run|execute)"


def known_tools(prompt: Prompt) -> dict[str, Schema]:
    """Return the parameters of each offered tool, and of `apply_patch`, which goes with `edit`."""
    offered = {tool.name: tool.parameters for tool in prompt.tools}
    return {"apply_patch": _PATCH} | offered if "edit" in offered else offered


class MarkdownScanner:
    """Scanner that reads Markdown from left to right, in pieces of any size, in linear time."""

    def __init__(self, tools: Iterable[str]) -> None:
        self._tools = tuple(tools)
        self._recent = ""
        self._fence = ""
        self._fence_is_new = False
        self._ticks = ""
        self._paragraph_quotes = False
        self._gives_examples = False
        self._needs_marker = False
        self.may_be_example = False
        """The words before the last marker leave open whether its call is meant."""

    @cached_property
    def _openings(self) -> tuple[str, ...]:
        return tuple(f"{prefix}{name}(" for name in self._tools for prefix in ("", "call:"))

    @property
    def line(self) -> str:
        """What has been read of the current line."""
        return self._recent.rpartition("\n")[2]

    def scan(self, text: str, at: int, *, is_whole: bool = True) -> tuple[int, bool]:
        """Read on from `at`. Return where the prose ends, and whether a call may begin there.

        Unless the text `is_whole`, stop early at what only more text can settle.
        """
        markup = re.compile(_MARKUP)
        while at < len(text):
            sign = markup.search(text, at)
            start = sign.start() if sign else len(text)
            step = text[at:start] or text[at : sign.end() if sign else None]
            if start == at or (self._is_at_start() and step.strip()):
                blanks = len(step) - len(step.lstrip()) if start > at else 0
                self._remember(step[:blanks])
                at = at + blanks
                step = step[blanks:]
                ahead = text[at : at + _LOOK_AHEAD]
                if not is_whole and self._needs_more(ahead, step):
                    return at, False
                if self._begins_call(ahead):
                    return at, True
                if start == at:
                    self._track_markup(step)
            self._remember(step)
            at += len(step)
        return at, False

    def skip_call(self) -> None:
        """Go on after a call, as on a new line."""
        self._remember(".\n")

    def skip_quotation(self, text: str) -> None:
        """Go on after text that `scan` stopped at, and that proved not to be a call."""
        self._remember(text)

    def rule_out(self, sign: str) -> None:
        """Go on from where `scan` stopped, at something without a marker that is no call."""
        self._needs_marker = True
        self._paragraph_quotes = sign != "`"

    def _remember(self, text: str) -> None:
        self._recent = (self._recent + text)[-_LEAD_IN:]

    def _is_at_start(self) -> bool:
        return len(self._recent) < _LEAD_IN and not self._recent.strip()

    def _is_quoting(self) -> bool:
        return bool(self._fence or self._ticks or self._paragraph_quotes or self._gives_examples)

    def _needs_more(self, ahead: str, step: str) -> bool:
        if len(ahead) == _LOOK_AHEAD:
            return False
        if step == ahead and step[0] in "`~":
            return True
        starts = MARKERS + (self._openings if self._is_at_start() else ())
        return not self._is_quoting() and (
            any(start.startswith(ahead) and start != ahead for start in starts)
            or (ahead.startswith(("{", "[", "```")) and self._may_be_unmarked())
        )

    def _begins_call(self, ahead: str) -> bool:
        if self._is_quoting():
            return False
        if ahead.startswith(MARKERS):
            role = _classify_lead_in(self._recent)
            self._gives_examples = role == "example"
            self.may_be_example = role == "doubtful"
            self._paragraph_quotes = self._is_mention()
            return not self._is_quoting()
        if ahead.startswith(self._openings):
            return self._is_at_start() and not self._needs_marker
        return ahead[0] in "{[`" and bool(re.match(_JSON, ahead)) and self._may_be_unmarked()

    def _is_mention(self) -> bool:
        """Return whether a marker is indented as code, quoted, or part of a sentence."""
        line = self.line
        if not line.strip():
            return len(line.expandtabs(4)) >= 4
        if line.endswith((*"\"'“‘(*", "<code>", "<pre>")):
            return True
        in_sentence = line.endswith(" ") and line.rstrip()[-1] not in ".!:。"
        return in_sentence and not _is_announcement(line)

    def _may_be_unmarked(self) -> bool:
        lead_in = self._recent
        if self._needs_marker or len(lead_in) == _LEAD_IN:
            return False
        is_apart = not self.line.strip() or self.line.rstrip().endswith((":", "."))
        return not lead_in.strip() or (is_apart and _is_announcement(lead_in))

    def _track_markup(self, sign: str) -> None:
        opens_line = not self.line.strip()
        if sign == "\n":
            self._fence_is_new = False
            if opens_line:
                self._ticks = ""
                self._paragraph_quotes = False
        elif self._fence:
            if sign.startswith(self._fence) and (opens_line or self._fence_is_new):
                self._fence = ""
        elif self._ticks:
            if sign == self._ticks:
                self._ticks = ""
        elif sign.startswith("```") or (sign.startswith("~~~") and opens_line):
            self._fence = sign
            self._fence_is_new = True
        elif sign[0] == "`":
            self._ticks = sign
        elif sign == ">" and not self.line.strip(" \t-*"):
            self._paragraph_quotes = True


def _is_announcement(words: str) -> bool:
    """Return whether the writer says that it is about to act, and nothing suggests otherwise."""
    return bool(re.search(_INTENT, words)) and not re.search(_HEDGE, words)


def is_disclaimer(words: str) -> bool:
    """Return whether the words after a call suggest that it was only shown."""
    return bool(re.search(_DISCLAIMER, words))


def _classify_lead_in(words: str) -> Literal["call", "doubtful", "example"]:
    """Judge by the last sentence. One with a full stop is complete, so it can only raise doubt."""
    sentence = re.split(r"(?<!e\.g)[.!?]\s|\n", words.rstrip())[-1]
    if re.search(rf"{_INTENT}(?! (now )?({_SHOWING}|not|never))", sentence):
        return "call"
    if re.search(_EXAMPLE, sentence) and not sentence.endswith((".", "!")):
        return "example"
    return "doubtful" if re.search(_PERHAPS_EXAMPLE, sentence) else "call"
