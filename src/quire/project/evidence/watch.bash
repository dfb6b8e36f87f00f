# Runs a command as it is, and leaves a record of it beside this file, which `watching.py` reads.
# The first argument names the record.

__record=${0%/*}/$1.$$
shift
# A shell of its own starts the command, so that an error in starting it does not name this file.
__start=("$BASH" -pc '"$@"' bash "$@")
__program=$(type -P -- "$1") || exec "${__start[@]}"
# The command may have been given a PATH that lacks the programs used here.
__path=$PATH:/usr/bin:/bin

# Only variables that hold options are written out, as any other may hold a secret.
{
    printf '%s\0' "$PWD" "$__program" "$#" "$@"
    for __name in $(compgen -e); do
        case $__name=${!__name} in
        *FLAGS="${!__name}" | PYTEST_ADDOPTS=* | PYTHONPATH=*) __value=${!__name} ;;
        "$__name="/*) __value=/ ;;
        *) __value=${!__name:+set} ;;
        esac
        printf '%s=%s\0' "$__name" "$__value"
    done
} >"$__record.started"

# Pass the input on, and keep both ends of it. A reader that leaves, as `head` does, stops nothing.
__copy() {
    trap '' PIPE
    PATH=$__path
    tee /dev/fd/7 7>&1 >&6 2>/dev/null | {
        dd bs=4096 count=2000 2>/dev/null
        tail -c 4000000
    } >>"$__record.log"
} 6>&1

exec 8> >(__copy)
__copiers=$!
if [[ /dev/fd/1 -ef /dev/fd/2 ]]; then
    exec 9>&8
else
    exec 9> >(__copy >&2 8>&-)
    __copiers="$__copiers $!"
fi
{ "${__start[@]}" >&8 2>&9 8>&- 9>&-; } 2>/dev/null
__status=$?
PATH=$__path
exec 8>&- 9>&-

# A server that the command left running may hold its output open, so the wait is bounded.
for ((__tries = 0; __tries < 200; __tries++)); do
    for __copier in $__copiers; do
        kill -0 "$__copier" 2>/dev/null && { sleep 0.005; continue 2; }
    done
    break
done
echo "$__status" >"$__record.ended"
exit "$__status"
