"""Recognising commands that gain privileges, which no process under the filter can do."""

import os
import re

_PRIVILEGED = "sudo|doas|su|pkexec|newgrp|apptainer|singularity|podman|fusermount3?"


def names_program(command: str, names: str) -> bool:
    """Tell whether a command may start a program whose name fits a pattern, or a wrapper of one.

    A longer name, as in `docs/singularity.md` or `/home/su/bin`, is some other file's.
    """
    wrapper = r"-(?:compose|remote|spawn|mcp[\w-]*)|(?:-[\w-]*)?\.sh"
    return bool(re.search(rf"\b(?:{names})(?:{wrapper})?(?![\w./(-])", command))


def needs_privileges(command: str) -> bool:
    """Tell whether a command would gain privileges that this process lacks."""
    return bool(os.geteuid()) and names_program(command, _PRIVILEGED)
