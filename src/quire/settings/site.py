"""A site's rules, in `/etc/quire`, which bind every user and which no setting can loosen."""

from collections.abc import Iterable
from functools import cache
from pathlib import Path
from typing import Literal

from msgspec.structs import replace

from quire.core.errors import UsageError, describe_error
from quire.core.records import Count
from quire.core.schema import SchemaError, convert_user_input
from quire.core.text import format_list
from quire.settings.schema import Positive, SandboxSettings, Section, Settings
from quire.storage.documents import parse_mapping

FOLDER = Path("/etc/quire")
"""No variable moves it, since a user could set that."""
FORMAT_VERSION = 1
SUFFIXES = (".yaml", ".yml")

DELEGATES = "delegates"
SERVED = "served"

_MAX_LISTED = 12


class SiteRules(Section, frozen=True):
    """One file of rules. A key that is left out allows anything."""

    version: Positive = FORMAT_VERSION
    contact: str = ""
    targets: list[str] | None = None
    sandbox: Literal["bubblewrap", "landlock", "seatbelt"] | None = None
    hosts: list[str] | None = None
    partitions: list[str] | None = None
    max_jobs: Count | None = None

    def __post_init__(self) -> None:
        from quire.core.hosts import parse_host

        for host in (*(self.targets or ()), *(self.hosts or ())):
            parse_host(host)
        if self.hosts is not None and self.sandbox != "bubblewrap":
            raise ValueError("`hosts` needs `sandbox: bubblewrap`, as no other can enforce it")


class Site:
    """All of a machine's rules, each with the name of its file. Every one of them must hold."""

    def __init__(self, files: Iterable[tuple[str, bytes]] = ()) -> None:
        """Raise `UsageError` for a file that cannot be understood, so that it is never ignored."""
        self.rules = {name: _parse(name, source) for name, source in files}

    def bind(self, settings: Settings) -> Settings:
        """Return the settings, made as strict as the rules ask."""
        for rules in self.rules.values():
            listed = [each.strip().lower() for each in rules.targets or ()]
            if (rules.sandbox or rules.targets is not None) and DELEGATES not in listed:
                settings = replace(settings, delegation=replace(settings.delegation, agents=[]))
            if rules.hosts is not None:
                settings = replace(settings, web=replace(settings.web, enabled=False))
        return replace(settings, sandbox=self.bind_sandbox(settings.sandbox))

    def bind_sandbox(self, sandbox: SandboxSettings) -> SandboxSettings:
        wanted = [rules.sandbox for rules in self.rules.values() if rules.sandbox]
        if not wanted or (sandbox.backend == "bubblewrap" and not sandbox.network):
            return sandbox
        backend = "bubblewrap" if "bubblewrap" in (*wanted, sandbox.backend) else wanted[0]
        return replace(sandbox, backend=backend, network=False)

    def sandbox_refusal(self) -> str | None:
        """Say why no command may leave the sandbox, if that is so."""
        refusals = (_refusal(n, r, "a sandbox for every command") for n, r in self._with("sandbox"))
        return next(refusals, None)

    def web_refusal(self) -> str | None:
        """Say why `web_fetch` is off, for a worker whose settings were made on another machine."""
        return next((_refusal(n, r, "no use of web_fetch") for n, r in self._with("hosts")), None)

    def submission_refusal(self) -> str | None:
        """Say why a command may not submit jobs itself, if that is so."""
        what = "limits on jobs, so only Quire may submit them. Use bash with a `node`"
        limiting = (*self._with("partitions"), *self._with("max_jobs"))
        return next((_refusal(name, rules, what) for name, rules in limiting), None)

    def host_refusal(self, host: str) -> str | None:
        """Say why commands may not reach a host, or all those of a pattern."""
        for name, rules in self._with("hosts"):
            from quire.core.hosts import valid_hosts

            asked = valid_hosts([host])
            listed = valid_hosts(rules.hosts or ())
            pairs = [(each.name, port) for each in asked for port in each.ports]
            if not all(any(each.matches(*pair) for each in listed) for pair in pairs):
                return _refusal(name, rules, f"only {_names(rules.hosts, 'hosts')}, and not {host}")
        return None

    def require_target(self, target: str, place: str) -> None:
        """Raise `UsageError` unless a model may be used at a url, or at a place named by a word."""
        for name, rules in self._with("targets"):
            if not _is_listed(place, rules.targets or ()):
                allowed = _names(rules.targets, "targets")
                raise UsageError(_refusal(name, rules, f"only {allowed}, and not `{target}`"))

    def require_partitions(self, asked: list[str]) -> None:
        """Raise `UsageError` unless a job names its partitions, and all of them are allowed."""
        for name, rules in self._with("partitions"):
            if not asked or not set(asked) <= set(rules.partitions or ()):
                what = f"only {_names(rules.partitions, 'partitions')}. Set the node's to one"
                raise UsageError(_refusal(name, rules, what))

    @property
    def limits_partitions(self) -> bool:
        return bool(self._with("partitions"))

    @property
    def limits_jobs(self) -> bool:
        return bool(self._with("max_jobs"))

    def require_room(self, jobs: int) -> None:
        """Raise `UsageError` unless a user who has this many jobs may submit another."""
        for name, rules in self._with("max_jobs"):
            if jobs >= (rules.max_jobs or 0):
                what = f"at most {rules.max_jobs} of Quire's jobs at once, and you have {jobs}"
                raise UsageError(_refusal(name, rules, f"{what}. Wait for one, or cancel one"))

    def _with(self, key: str) -> list[tuple[str, SiteRules]]:
        return [(n, rules) for n, rules in self.rules.items() if getattr(rules, key) is not None]


@cache
def local_site() -> Site:
    """Return this machine's rules, or raise `UsageError` if they exist and cannot be read."""
    try:
        paths = sorted(path for path in FOLDER.iterdir() if path.suffix.lower() in SUFFIXES)
    except FileNotFoundError:
        return Site()
    except OSError as error:
        raise _unreadable(describe_error(error)) from None
    try:
        return Site([(str(path), path.read_bytes()) for path in paths])
    except OSError as error:
        raise _unreadable(describe_error(error)) from None


def _parse(name: str, source: bytes) -> SiteRules:
    try:
        values = parse_mapping(source, Path(name), newest=FORMAT_VERSION)
        return convert_user_input(values, SiteRules)
    except SchemaError as error:
        raise _unreadable(f"{name}: {error}") from None
    except UsageError as error:
        raise _unreadable(str(error)) from None


def _unreadable(why: str) -> UsageError:
    sentence = why if why.endswith((".", "?")) else f"{why}."
    return UsageError(f"The site's rules cannot be used. {sentence} Tell your administrator.")


def _is_listed(place: str, allowed: Iterable[str]) -> bool:
    """Tell whether a list has a url's host. One that is listed with no port has them all."""
    from urllib.parse import urlsplit

    from quire.core.hosts import valid_hosts

    try:
        url = urlsplit(place if "://" in place else f"http://{place}")
        port = url.port or (443 if url.scheme == "https" else 80)
    except ValueError:
        return False
    hosts = (replace(each, port=each.port or port) for each in valid_hosts(allowed))
    return "\\" not in url.netloc and any(each.matches(url.hostname or "", port) for each in hosts)


def _names(names: list[str] | None, kind: str) -> str:
    return (
        f"the {kind} {format_list(names, _MAX_LISTED)}"
        if names
        else f"listed {kind}, of which there are none"
    )


def _refusal(name: str, rules: SiteRules, what: str) -> str:
    contact = f" The contact is {rules.contact}." if rules.contact else ""
    return f"The site's rules, in {name}, ask for {what}.{contact}"
