"""Holding jobs to the rules of this machine's site and of the cluster's."""

from collections import defaultdict
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from shlex import quote

from quire.dispatch.transports import Transport
from quire.settings.site import FOLDER, Site, local_site

_READ_RULES = (
    f"for f in {quote(str(FOLDER))}/*; do case $f in *.[yY][aA][mM][lL]|*.[yY][mM][lL]) "
    """printf '%s\\0' "$f"; cat "$f" || exit 1; printf '\\0';; esac; done"""
)

_sites: dict[str, Site] = {}
"""The rules of each login host, which a process reads once."""
_admitted = defaultdict[str | None, set[str]](set)
"""By login host, the jobs that were allowed and that the scheduler may not list yet."""


@asynccontextmanager
async def room_for_job(transport: Transport, name: str) -> AsyncIterator[None]:
    """Count a job while a block submits it. Raise `QuireError` unless every site allows it."""
    admitted = _admitted[transport.node.host]
    if transport.scheduler:
        await _require_room(transport, admitted)
        admitted.add(name)
    try:
        yield
    finally:
        admitted.discard(name)


async def _require_room(transport: Transport, admitted: set[str]) -> None:
    sites = [local_site(), await _site_at_login(transport)]
    for site in sites:
        if site.limits_partitions:
            site.require_partitions(list(transport.job_request().partitions))
    if any(site.limits_jobs for site in sites):
        before = set(admitted)  # one of them may be submitted just after the listing was made
        listed = await transport.list_jobs()
        unlisted = (before | admitted) - listed.keys()
        for site in sites:
            site.require_room(sum(job.phase != "ended" for job in listed.values()) + len(unlisted))


async def _site_at_login(transport: Transport) -> Site:
    host = transport.node.host
    if not (host and transport.login.is_remote):
        return Site()
    if host not in _sites:
        fields = (await transport.output_of(_READ_RULES)).split(b"\0")
        names = (f"{host}:{name.decode(errors='replace')}" for name in fields[::2])
        _sites[host] = Site(zip(names, fields[1::2], strict=False))
    return _sites[host]
