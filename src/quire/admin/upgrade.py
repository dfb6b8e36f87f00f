"""Planning of an upgrade from the git repository or folder that Quire was installed from.

A package index is never used, since the name there may belong to someone else.
"""

import re
import shlex
from contextlib import suppress
from typing import Literal
from urllib.parse import quote

from packaging.version import InvalidVersion, Version

from quire.admin.installation import (
    NAME,
    Command,
    Installation,
    InstallSource,
    ManualStepError,
    install_commands,
    require_program,
    run_command,
    with_extras,
)
from quire.core.errors import QuireError, UsageError
from quire.core.records import Record

Channel = Literal["latest", "beta", "dev"]

_LISTING_SECONDS = 60


class Upgrade(Record, frozen=True):
    """What is on `offer`, in a sentence, and the `commands` that install it if it is newer."""

    offer: str
    commands: tuple[Command, ...] = ()


async def plan_upgrade(installed: Installation, channel: Channel) -> Upgrade:
    """Find what the source offers, changing nothing, or raise `ManualStepError`."""
    origin = _require_upgradable_source(installed)
    if origin.dir_info:
        if channel != "latest":
            raise UsageError(
                f"Quire came from the folder {origin.path}, which has no channels. "
                "Check out what you want there, then run `quire upgrade`."
            )
        url = origin.url
        offer = f"The source is the folder {origin.path}, as it stands."
    elif channel == "dev":
        commit = await _head_commit(origin.url)
        url = f"git+{origin.url}"
        offer = f"The default branch of {origin.url} is at {commit[:8]}."
        if commit == installed.commit:
            return Upgrade(offer)
    else:
        version, tag = await _newest_tag(origin.url, channel)
        url = f"git+{origin.url}@{quote(tag)}"
        offer = f"The newest {'tag' if channel == 'beta' else 'release'} at {origin.url} is {tag}."
        if version <= Version(installed.version):
            return Upgrade(offer)
    fragment = f"#subdirectory={origin.subdirectory}" if origin.subdirectory else ""
    commands = install_commands(
        installed, f"{with_extras(NAME, installed.extras)} @ {url}{fragment}"
    )
    require_program(commands)
    return Upgrade(offer, tuple(commands))


def _require_upgradable_source(installed: Installation) -> InstallSource:
    origin = installed.origin
    if checkout := installed.checkout:
        raise ManualStepError(
            f"Quire runs from the checkout {checkout}. Run `git -C {shlex.quote(str(checkout))} "
            "pull`, and install it again if its dependencies have changed."
        )
    if installed.installer not in ("pip", "pipx", "uv", "uv tool"):
        raise ManualStepError(
            f"Quire was put in {installed.site} by {installed.installer}. "
            "Upgrade it with that, from the same source."
        )
    if origin is None:
        why = "Nothing records where Quire came from, and it is not on PyPI"
    elif origin.dir_info and not origin.path.is_dir():
        why = f"Quire came from {origin.path}, which is gone"
    elif origin.dir_info or (origin.vcs_info and origin.vcs_info.vcs == "git"):
        return origin
    else:
        why = f"Quire came from {origin.url}, where it cannot look for a newer version"
    command = install_commands(installed, f"{with_extras(NAME, installed.extras)} @ file:///PATH")
    raise ManualStepError(
        f"{why}. Get a newer wheel or checkout, then run `{shlex.join(command[0])}`."
    )


async def _head_commit(url: str) -> str:
    if commit := (await _list_references(url, "HEAD")).get("HEAD"):
        return commit
    raise QuireError(f"{url} has no default branch. Try `quire upgrade --channel=latest`.")


async def _newest_tag(url: str, channel: Channel) -> tuple[Version, str]:
    """Return the channel's highest version, as PEP 440 orders them, and its tag."""
    tags = []
    for reference in await _list_references(url, "refs/tags/*"):
        with suppress(InvalidVersion):
            tag = reference.removeprefix("refs/tags/")
            tags.append((Version(tag), tag))
    if eligible := [each for each in tags if channel == "beta" or not each[0].is_prerelease]:
        return max(eligible)
    raise ManualStepError(
        f"{url} has no release tag. Try `quire upgrade --channel={'beta' if tags else 'dev'}`."
    )


async def _list_references(url: str, pattern: str) -> dict[str, str]:
    listing = await run_command(("git", "ls-remote", "--", url, pattern), _LISTING_SECONDS)
    return {name: commit for commit, name in re.findall(r"(?m)^([0-9a-f]+)\t(\S+)$", listing)}
