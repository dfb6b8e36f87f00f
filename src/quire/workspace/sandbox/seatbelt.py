"""Seatbelt, the sandbox of macOS. It has not been run: see docs/sandbox.md."""

from functools import partial
from pathlib import Path

from quire.core.process import Runner, WithPrefix
from quire.workspace.sandbox.rules import SandboxRules

PROGRAM = "/usr/bin/sandbox-exec"

# The last rule that fits is the one that holds.
_BASE_PROFILE = """\
(version 1)
(allow default)
(deny file-write* network* appleevent-send lsopen job-creation)
(deny signal)
(allow signal (target same-sandbox))
(allow file-write* (regex #"^/dev/(null|zero|tty.*|ptmx|fd/.*|dtracehelper)$"))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))"""
_NETWORK_PROFILE = """\
(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))"""


class Seatbelt:
    """The backend on macOS, which runs commands through `sandbox-exec`."""

    name = "seatbelt"
    has_set_up = False

    def confine(self, runner: Runner, rules: SandboxRules) -> Runner:
        return WithPrefix(runner, partial(self.prefix, rules))

    def prefix(self, rules: SandboxRules, cwd: Path) -> list[str]:
        guarded = (*rules.read_only, *rules.hidden)
        pinned = {folder for path in guarded for folder in path.parents}
        pinned = set(filter(rules.is_writable, pinned))
        sections = [
            ("allow file-write*", "subpath", rules.writable),
            ("deny file-write*", "subpath", rules.read_only),
            ("deny file-write-unlink", "literal", sorted(pinned)),
        ]
        for path in sorted({*rules.hidden, *rules.shown}):  # a folder before what is in it
            if path in rules.hidden:
                sections.append(("deny file-write* file-read-data", "subpath", [path]))
                continue
            sections.append(("allow file-read-data", "subpath", [path]))
            if path in rules.writable:
                inside = [each for each in rules.read_only if each.is_relative_to(path)]
                sections.append(("allow file-write*", "subpath", [path]))
                sections.append(("deny file-write*", "subpath", inside))
        profile = [_BASE_PROFILE, *([_NETWORK_PROFILE] if rules.network else [])]
        parameters: list[str] = []  # so that no path is read as part of the profile
        for rule, scope, paths in sections:
            for path in paths:
                profile.append(f'({rule} ({scope} (param "P{len(parameters)}")))')
                parameters.append(f"-DP{len(parameters)}={path}")
        return [PROGRAM, "-p", "\n".join(profile), *parameters, "--"]

    def gaps(self, rules: SandboxRules) -> list[str]:
        return [
            "Quire's Seatbelt profile is untested",
            "servers on loopback can be reached",
            "git fails where it would read a hidden file",
            "a tool that ignores XDG_CACHE_HOME cannot keep a cache in the user's cache folder",
        ]
