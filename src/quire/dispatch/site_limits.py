"""Holding jobs to the rules of this machine's site and of the cluster's."""

import time
from collections import defaultdict
from shlex import quote

from quire.dispatch.transports import Transport
from quire.settings.site import FOLDER, Site, local_site

_READ_RULES = (
    f"for f in {quote(str(FOLDER))}/*; do case $f in *.[yY][aA][mM][lL]|*.[yY][mM][lL]) "
    """printf '%s\\0' "$f"; cat "$f" || exit 1; printf '\\0';; esac; done"""
)
_SUBMISSION_SECONDS = 30

_sites: dict[str, Site] = {}
"""The rules of each login host, which a process reads once."""
_admitted = defaultdict[str | None, dict[str, float]](dict)
"""By login host, when each job was allowed that the scheduler may not list yet."""


async def require_room_for_job(transport: Transport, name: str) -> None:
    """Raise `QuireError` unless every site's rules allow a job of this name on a node."""
    if not transport.scheduler:
        return
    node = transport.node
    sites = [local_site(), await _site_at_login(transport)]
    for site in sites:
        if site.limits_partitions:
            site.require_partitions(list(transport.job_request().partitions))
    if any(site.limits_jobs for site in sites):
        listed = await transport.list_jobs()
        now = time.monotonic()
        recent = {n for n, at in _admitted[node.host].items() if now - at < _SUBMISSION_SECONDS}
        count = sum(job.phase != "ended" for job in listed.values()) + len(recent - listed.keys())
        for site in sites:
            site.require_room(count)
        _admitted[node.host][name] = now


async def _site_at_login(transport: Transport) -> Site:
    host = transport.node.host
    if not (host and transport.login.is_remote):
        return Site()
    if host not in _sites:
        fields = (await transport.output_of(_READ_RULES)).split(b"\0")
        names = (f"{host}:{name.decode(errors='replace')}" for name in fields[::2])
        _sites[host] = Site(zip(names, fields[1::2], strict=False))
    return _sites[host]
