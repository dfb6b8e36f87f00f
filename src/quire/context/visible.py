"""What the model can see of a file just now, for the tools that guard against blind changes."""

from quire.context.access import ALL_LINES, Lines, absolute_path
from quire.context.working_set import WorkingSet
from quire.core.messages import AssistantMessage, ToolCall
from quire.core.patch_calls import expand_patch_call, replacements
from quire.core.records import strings_in
from quire.core.tool import VisibleText


def lines_in_view(view: WorkingSet, path: str) -> list[Lines]:
    """Return the ranges of a file that the model can see as they now are, read or written."""
    ranges: list[Lines] = []
    version = None
    for unit in view.units:
        if unit.timeline and path in unit.access.writes:
            ranges = []  # the change itself is out of view
        if unit.call is None or unit.outcome != "ok":
            continue
        is_edit = unit.call.name in ("edit", "apply_patch")
        if (seen := unit.hashes.get(path, version)) != version and not is_edit:
            ranges = []  # they were of another version
        version = seen
        if path in unit.hashes and _writes_whole(unit.call, unit.root, path):
            ranges.append(ALL_LINES)
        elif unit.call.name == "bash" and unit.observation.get("truncated"):
            continue  # the command names lines that its output does not show
        elif not unit.evicted and (path in unit.hashes or path in unit.access.paths):
            views = unit.access.views  # a read through a link names another path
            ranges += (v.lines for v in views if v.lines and (v.path == path or unit.hashes))
    is_latest = version in (None, view.file_hashes.get(path))  # a later step may have left
    return sorted(ranges) if is_latest else []


def visible_text(view: WorkingSet, path: str) -> VisibleText:
    """Return the text in view, with the reads of one file set apart."""
    visible = VisibleText([], [], [], [], [])
    for unit in view.units:
        text = unit.message.text
        if unit.call and unit.outcome == "ok" and path in unit.access.writes:
            for call in expand_patch_call(unit.call):
                if absolute_path(unit.root, str(call.arguments.get("path"))) == path:
                    visible.edits.extend((old, new) for old, new in replacements(call) if old)
        if isinstance(unit.message, AssistantMessage):
            visible.others.extend(strings_in([call.arguments for call in unit.message.calls]))
        elif unit.is_from_user:
            visible.others.append(text)
        elif not unit.evicted:
            visible.outputs.append(text)
            if unit.call and unit.call.name == "read" and path in unit.hashes:
                visible.reads.append(text)
                if column := unit.observation.get("column"):
                    visible.line_parts.append((column, text.partition("\n")[0]))
    return visible


def _writes_whole(call: ToolCall, root: str, path: str) -> bool:
    added = (each.arguments["path"] for each in expand_patch_call(call) if each.name == "write")
    return call.name == "write" or any(absolute_path(root, each) == path for each in added)
