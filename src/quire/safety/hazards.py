"""Damage control: commands that are refused, or confirmed, where nothing could undo them."""

import re
from collections.abc import Callable, Iterator
from typing import Literal

from msgspec.structs import replace

from quire.core.records import Record
from quire.safety.invocations import SHELLS, CommandLine, Invocation, join_globs
from quire.safety.shell import normalise_path

Test = Callable[[Invocation], object]

_DATABASES = "psql mysql mariadb sqlite3 duckdb clickhouse-client sqlcmd"
_FILE_DATABASES = ("sqlite3", "duckdb")
_CLOUDS = "aws gcloud gsutil az firebase vercel netlify wrangler kubectl terraform"
_INTERPRETERS = SHELLS | {"python", "python3", "perl", "ruby", "node", "eval", "source", "."}
_DISKS = r"/dev/(?!null|zero|std|tty|fd/|shm/|u?random)"
_GIT_OPTIONS_WITH_VALUE = frozenset({"-C", "-c", "--git-dir", "--work-tree", "--namespace"})


class Hazard(Record, frozen=True):
    """A rule against a dangerous command. `programs` names git's subcommands as in `git:push`.

    What it `harms` says whether the sandbox and undo make it safe: they do if that is only `files`.
    """

    id: str
    verdict: Literal["deny", "ask"]
    programs: str
    test: Test
    reason: str
    harms: Literal["files", "hosts", "machine"] = "files"


def _with_option(letters: str, *names: str) -> Test:
    return lambda invocation: invocation.has_option(letters, *names)


def _with_argument(pattern: str) -> Test:
    return lambda invocation: any(re.fullmatch(pattern, text) for text in invocation.texts[1:])


def _with_first_argument(pattern: str) -> Test:
    return lambda invocation: invocation.operands and re.fullmatch(pattern, invocation.texts[1])


def _with_sql(pattern: str) -> Test:
    def test(invocation: Invocation) -> bool:
        statements = ";".join([*invocation.texts, invocation.part.here]).split(";")
        return any(re.match(rf"(?is)(-\S*=|\s*){pattern}", each) for each in statements)

    return test


def _always(_: Invocation) -> bool:
    return True


def _is_disk(path: str) -> bool:
    return bool(re.match(_DISKS, normalise_path(path)))


def _is_disk_copy(dd: Invocation) -> bool:
    return any(text.startswith("of=") and _is_disk(text[3:]) for text in dd.texts)


def _is_forced_push(push: Invocation) -> object:
    has_force = push.has_option("f", "--force", "--force-with-lease", "--mirror")
    return has_force or _with_argument(r"\+.+")(push)


def _is_forced_clean(clean: Invocation) -> bool:
    return clean.has_option("f", "--force") and not clean.has_option("n", "--dry-run")


def _is_full_discard(command: Invocation) -> object:
    if command.name == "git:restore" and command.has_option("S", "--staged"):
        return command.has_option("W", "--worktree")
    has_force = command.has_option("f", "--force", "--discard-changes")
    return has_force or _with_argument(r"\./?|:/|\*")(command)


def _is_remote_delete(push: Invocation) -> object:
    return push.has_option("d", "--delete", "--prune") or _with_argument(":.+")(push)


def _is_forced_delete(branch: Invocation) -> bool:
    return branch.has_option("D") or (
        branch.has_option("d", "--delete") and branch.has_option("f", "--force")
    )


def _is_mass_kill(kill: Invocation) -> object:
    if kill.name == "kill":
        return "-1" in kill.texts[2:]
    has_sigkill = _with_argument("(?i)-(9|(SIG)?KILL)")(kill)
    return has_sigkill or kill.has_option("uU", "--user") or kill.name == "killall5"


_BY_NAME = "Remove files by name, with plain rm and rmdir"
# fmt: off
RULES = (
    Hazard("rm-recursive-or-force", "deny", "rm", _with_option("rRf", "--recursive", "--force"),
           f"here rm -r and rm -f could remove what undo has no copy of. {_BY_NAME}"),
    Hazard("sudo-rm", "deny", "sudo doas", _with_argument("(.*/)?rm"),
           "it deletes as another user"),
    Hazard("find-delete", "deny", "find", _with_argument("-delete"),
           f"it deletes unseen. {_BY_NAME}"),
    Hazard("rsync-delete", "deny", "rsync", _with_argument("--del(ete.*)?"),
           "it deletes at the far end"),
    Hazard("shred", "deny", "shred wipefs blkdiscard", _always, "it destroys data for good"),
    Hazard("chmod-777", "deny", "chmod", _with_argument(r"0?777|(a|ugo)[+=]rwx"),
           "it lets every user change the files"),
    Hazard("dd-device", "deny", "dd", _is_disk_copy, "it overwrites a device"),
    Hazard("mkfs", "deny", "mkfs mke2fs mkswap", _always, "it erases a file system"),
    Hazard("mass-kill", "deny", "kill pkill killall killall5", _is_mass_kill,
           "it kills processes wholesale. Stop a job by its id"),
    Hazard("history-wipe", "deny", "history", _with_option("c"), "it erases the shell's history"),
    Hazard("git-force-push", "deny", "git:push", _is_forced_push,
           "it overwrites published history", "hosts"),
    Hazard("git-reset-hard", "deny", "git:reset", _with_option("", "--hard"),
           "it discards uncommitted work"),
    Hazard("git-clean", "deny", "git:clean", _is_forced_clean, "it deletes untracked work"),
    Hazard("git-stash-clear", "deny", "git:stash", _with_first_argument("clear"),
           "it deletes every stash"),
    Hazard("git-reflog-expire", "deny", "git:reflog", _with_first_argument("expire|delete"),
           "it removes the way back to lost commits"),
    Hazard("git-prune-now", "deny", "git:gc", _with_argument("--prune=(now|all)"),
           "it removes the way back to lost commits"),
    Hazard("git-rewrite", "deny", "git:filter-branch git:filter-repo", _always,
           "it rewrites the whole history"),
    Hazard("cloud-delete", "deny", _CLOUDS,
           _with_argument(r"(\w+:)*(delete|destroy|terminate|remove|rm|rb)(-(?!iam-policy).*)?"),
           "it deletes cloud resources", "hosts"),
    Hazard("sql-drop", "deny", _DATABASES, _with_sql(r"(drop|truncate)\s"), "it destroys a table",
           "hosts"),
    Hazard("sql-delete-all", "deny", _DATABASES, _with_sql(r"delete\s+from\b(?!.*\bwhere\b)"),
           "it deletes every row", "hosts"),
    Hazard("sql-delete", "ask", _DATABASES, _with_sql(r"delete\s+from\b"), "it deletes rows",
           "hosts"),
    Hazard("git-discard-all", "ask", "git:checkout git:restore git:switch", _is_full_discard,
           "it discards every uncommitted change"),
    Hazard("git-stash-drop", "ask", "git:stash", _with_first_argument("drop"),
           "it deletes a stash"),
    Hazard("git-branch-delete", "ask", "git:branch", _is_forced_delete,
           "it deletes a branch that may not be merged"),
    Hazard("git-remote-delete", "ask", "git:push", _is_remote_delete, "it deletes a remote branch",
           "hosts"),
    Hazard("truncate-to-zero", "ask", "truncate", _with_argument("(-s|--size=)?0"),
           "it empties a file"),
    Hazard("cloud-iam", "ask", "gcloud", _with_argument("(add|remove|set)-iam-policy.*"),
           "it changes who has access", "hosts"),
)
_FORK_BOMB = Hazard("fork-bomb", "deny", "", _always, "it starts processes without end", "machine")
_DOWNLOAD = Hazard("download-to-shell", "deny", "", _always,
                 "it runs a download unread. Save the file and read it first")
_DEVICE = Hazard("redirect-to-device", "deny", "", _always, "it overwrites a device")
# fmt: on


def find_hazards(line: CommandLine) -> Iterator[Hazard]:
    """Yield each hazard that a command line matches."""
    download: Invocation | None = None
    for invocation in line.invocations:
        part = invocation.part
        named = with_subcommand(invocation)
        program = "mkfs" if named.name.startswith("mkfs.") else named.name
        for rule in (r for r in RULES if program in r.programs.split() and r.test(named)):
            yield replace(rule, harms="files") if program in _FILE_DATABASES else rule
        if part.piped and part.within == invocation.name:
            yield _FORK_BOMB
        if any(each.writes and _is_disk(each.target.text) for each in part.redirects):
            yield _DEVICE
        sources = [word for word in invocation.operands if word.pattern is not None]
        is_fed = download is not None and (part.piped or download.part.within == "$")
        if is_fed and program in _INTERPRETERS and (invocation.has_option("s") or not sources):
            yield _DOWNLOAD
        download = invocation if program in ("curl", "wget") else download if part.piped else None


def with_subcommand(invocation: Invocation) -> Invocation:
    """Turn `git -C x push -f` into `git:push -f`."""
    words = invocation.part.words
    at = 1
    if invocation.name != "git":
        return invocation
    while at < len(words) and words[at].text.startswith("-"):
        if words[at].text == "-C" and words[at + 1 :]:
            folder = join_globs(invocation.folder, words[at + 1].pattern)
            invocation = replace(invocation, folder=folder)
        at += 2 if words[at].text in _GIT_OPTIONS_WITH_VALUE else 1
    if at >= len(words):
        return invocation
    name = replace(words[at], text=f"git:{words[at].text}")
    return replace(invocation, part=replace(invocation.part, words=(name, *words[at + 1 :])))
