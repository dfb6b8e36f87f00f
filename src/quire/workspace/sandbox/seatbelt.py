"""Seatbelt, the sandbox of macOS. It has not been run: see docs/sandbox.md."""

from pathlib import Path

from quire.workspace.sandbox.walls import SandboxRules

PROGRAM = "/usr/bin/sandbox-exec"

# The last rule that fits is the one that holds.
_START = """\
(version 1)
(allow default)
(deny file-write* network* appleevent-send lsopen job-creation)
(deny signal)
(allow signal (target same-sandbox))
(allow file-write* (regex #"^/dev/(null|zero|tty.*|ptmx|fd/.*|dtracehelper)$"))
(allow network-bind network-inbound (local ip "localhost:*"))
(allow network-outbound (remote ip "localhost:*"))"""
_NETWORK = """\
(allow network-bind network-inbound (local ip))
(allow network-outbound (remote ip) (literal "/private/var/run/mDNSResponder"))"""


class Seatbelt:
    name = "seatbelt"

    def prefix(self, walls: SandboxRules, cwd: Path) -> list[str]:
        guarded = (*walls.read_only, *walls.hidden)
        pinned = {above for path in guarded for above in path.parents if walls.is_writable(above)}
        sections = (
            ("allow file-write*", "subpath", walls.writable),
            ("deny file-write*", "subpath", guarded),
            ("deny file-write-unlink", "literal", sorted(pinned)),
            ("deny file-read-data", "subpath", walls.hidden),
        )
        rules = [_START, *([_NETWORK] if walls.network else [])]
        parameters: list[str] = []  # so that no path is read as part of the profile
        for rule, reach, paths in sections:
            for path in paths:
                rules.append(f'({rule} ({reach} (param "P{len(parameters)}")))')
                parameters.append(f"-DP{len(parameters)}={path}")
        return [PROGRAM, "-p", "\n".join(rules), *parameters, "--"]

    def gaps(self, walls: SandboxRules) -> list[str]:
        return ["Quire's Seatbelt profile is untested", "servers on loopback can be reached"]
