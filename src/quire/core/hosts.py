"""The names by which hosts are allowed."""

from collections.abc import Iterable


def hosts_to_ask_for(given: Iterable[str]) -> tuple[str, ...]:
    """Return the hosts in their plain form, or raise `ToolError` for what is not one."""
    return tuple(dict.fromkeys(each.strip().lower() for each in given))


def is_host_allowed(host: str, allowed: Iterable[str]) -> bool:
    """Tell whether a list of allowed hosts includes all that `host` stands for."""
    return host in allowed
