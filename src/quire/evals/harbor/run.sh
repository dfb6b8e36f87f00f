# Starts the trial in folder $2 with Python $1, and waits for its turn to end. Logs go to $3.
# The shell is interactive because images activate the task's environment in ~/.bashrc.
setsid bash -ic 'exec "$@"' bash "$1" -Im quire.evals.harbor.trial "$2" "$PWD" "$3" \
    </dev/null >"$3/quire.txt" 2>&1 &
while [ ! -s "$2/status" ] && kill -0 $! 2>/dev/null; do sleep 0.2; done
rm -f "$2/order.json"
tail -n 20 "$3/quire.txt"
[ -s "$2/status" ] || echo 2 >"$2/status"
exit "$(cat "$2/status")"
