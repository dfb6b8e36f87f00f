#!/bin/sh
# Stands in for every git hook while the agent runs a command. It runs the repository's own hook
# of its name. As prepare-commit-msg it then adds the roles in QUIRE_ROLES, as QUIRE_IDENTITY.

# From here on, git sees the repository's own core.hooksPath.
n=0
while [ "$n" -lt "${GIT_CONFIG_COUNT:-0}" ]; do
    eval "value=\${GIT_CONFIG_VALUE_$n-}"
    case $value in */quire-hooks.config) export "GIT_CONFIG_VALUE_$n=/dev/null" ;; esac
    n=$((n + 1))
done

name=${0##*/}
own=$(git rev-parse --path-format=absolute --git-path "hooks/$name" 2>/dev/null)
if [ -f "$own" ] && [ -x "$own" ] && ! [ "$own" -ef "$0" ]; then
    [ "$name" = prepare-commit-msg ] || exec "$own" "$@"
    "$own" "$@" || exit
fi

[ "$name" = prepare-commit-msg ] && [ -n "$QUIRE_ROLES" ] || exit 0
[ "$AI_AGENT" = quire ] || QUIRE_ROLES=Assisted-by # another agent has put its own name there
case $2 in message | merge) ;; *) exit 0 ;; esac
[ "$GIT_EDITOR" = : ] || exit 0 # git sets this when it will open no editor
case $GIT_REFLOG_ACTION in *rebase* | cherry-pick* | revert*) exit 0 ;; esac
folder=$(git rev-parse --git-dir) || exit 0
for state in CHERRY_PICK_HEAD REVERT_HEAD SQUASH_MSG rebase-merge rebase-apply sequencer; do
    [ -e "$folder/$state" ] && exit 0
done

# Only git's own arguments tell `commit --amend -m` from `commit -m`.
if [ -r "/proc/$PPID/cmdline" ]; then
    words=$(tr '\n\0' ' \n' <"/proc/$PPID/cmdline")
else
    words=$(ps -o args= -p "$PPID" | tr ' ' '\n')
fi
printf '%s\n' "$words" | grep -Eqx 'commit|merge' || exit 0
printf '%s\n' "$words" | grep -Eqx -e '--am(e|en|end)?|--(fixup|squash)(=.*)?' && exit 0

file=$1 draft=$1.quire
set --
for role in $QUIRE_ROLES; do
    set -- "$@" --trailer "$role: $QUIRE_IDENTITY"
done
# A claim that only a receipt can back is dropped, since a model may copy one from the log.
LC_ALL=C awk '{ sub(/\r$/, ""); line = tolower($0) }
    line ~ /^quire-evidence *:/ { next }
    line ~ /^(tested|reviewed)-by *:/ && index(line, tolower(ENVIRON["QUIRE_IDENTITY"])) { next }
    { print }' "$file" >"$draft" &&
    if LC_ALL=C grep -q '[^[:space:]]' "$draft"; then # an empty message must still abort
        git interpret-trailers --in-place --no-divider --where end --if-missing add \
            --if-exists addIfDifferent "$@" "$draft" 2>/dev/null && mv "$draft" "$file"
    fi ||
    echo "quire: The trailers could not be added, so the commit goes on without them." >&2
rm -f "$draft" 2>/dev/null
exit 0
