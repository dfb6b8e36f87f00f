# Prints a line of JSON for each Python on the PATH, in $own, or where installers put them.
# `describe` must parse in every Python 3.
describe='
import importlib, json, os, platform, subprocess, sys
def lacks(name):
    try:
        importlib.import_module(name)
    except ImportError:
        return True
path = os.path.realpath(getattr(sys, "_base_executable", sys.executable))
try:
    libc = os.confstr("CS_GNU_LIBC_VERSION") or ""
except (OSError, ValueError):
    libc = "musl" if sys.platform == "linux" else ""
alone = subprocess.call([path, "-Ic", "import ssl, sqlite3, ctypes"], env={}, stderr=-3) == 0
print("@python " + json.dumps({
    "path": path, "version": sys.version_info[:3], "implementation": sys.implementation.name,
    "abiFlags": sys.abiflags, "system": platform.system(), "machine": platform.machine(),
    "libc": libc, "macos": platform.mac_ver()[0],
    "lacks": list(filter(lacks, ["ssl", "sqlite3", "ctypes", "zlib"])),
    "libraryPath": "" if alone else os.environ.get("LD_LIBRARY_PATH", "")}))
'
{
    echo "$PATH:/usr/local/bin:/usr/bin:$own" | tr : '\n'
    printf '%s\n' "$HOME"/.local/bin "$HOME"/.local/share/uv/python/*/bin "$HOME"/mini*3/bin \
        "$HOME"/.pyenv/versions/3.[1-9][0-9]*/bin
} | while read -r folder; do
    for python in "$folder"/python3 "$folder"/python3.[0-9] "$folder"/python3.[0-9][0-9]; do
        case $python in /*) [ -x "$python" ] && "$python" -Ic "$describe" </dev/null 2>/dev/null ;; esac
    done
done
true
