"""The host's resources that a sandbox opens or hides: folders, caches, devices and sockets."""

import os
import re
import sys
import tempfile
from functools import cache
from pathlib import Path

from quire.workspace.files import real_path

# Each cache, with the variable that moves it. {} is the user's cache folder.
_CACHES = {
    "{}/ccache": "CCACHE_DIR",
    "{}/sccache": "SCCACHE_DIR",
    "{}/pip": "PIP_CACHE_DIR",
    "{}/uv": "UV_CACHE_DIR",
    "{}/go-build": "GOCACHE",
    "{}/matplotlib": "",
    "{}/lmod": "",
    "~/go/pkg/mod": "GOMODCACHE",
    "~/.npm": "npm_config_cache",
    "~/.nv/ComputeCache": "CUDA_CACHE_PATH",
    "~/.triton/cache": "TRITON_CACHE_DIR",
    "~/.cupy/kernel_cache": "CUPY_CACHE_DIR",
    "~/.ccache": "",
    "~/.cargo/registry": "",
    "~/.cargo/git": "",
    "~/.julia/compiled": "",
    "~/.julia/logs": "",
    "~/.m2/repository": "",
    "~/.gradle/caches": "",
}
_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel", "infiniband", "cxi*", "hfi1*", "xpmem", "knem")

# User names on a cluster, and GPUs, are served through these.
NEEDED_SOCKETS = (
    "/run/nscd", "/var/lib/sss/pipes/nss", "/run/systemd/userdb", "/run/nvidia-persistenced"
)  # fmt: skip

_BOUND_SOCKET = re.compile(rb"^(?:\S+ +){7}(/.*)$", re.MULTILINE)


def temporary_folders() -> list[Path]:
    folders = [Path(name) for name in ("/tmp", "/var/tmp", tempfile.gettempdir())]
    return [folder.resolve() for folder in folders if folder.is_dir()]


def build_caches(spare: Path) -> tuple[list[Path], dict[str, str]]:
    """Return the caches that exist, and variables that move the missing ones into `spare`.

    A tool could not create its cache from inside the sandbox.
    """
    usual = "~/Library/Caches" if sys.platform == "darwin" else "~/.cache"
    caches = os.environ.get("XDG_CACHE_HOME") or usual
    spare.mkdir(parents=True, exist_ok=True)
    folders = [spare.resolve()]
    moved = {}
    for default, variable in _CACHES.items():
        folder = Path(os.environ.get(variable) or default.format(caches)).expanduser()
        if folder.is_absolute() and folder.is_dir():
            folders.append(folder.resolve())
        elif variable and not os.environ.get(variable):
            moved[variable] = str(spare / variable.lower())
    if Path("~/.ccache").expanduser().is_dir():  # the older place, which ccache still prefers
        moved.pop("CCACHE_DIR", None)
    return folders, moved


@cache
def accelerators() -> list[Path]:
    """List the device files of GPUs and interconnects."""
    return [device for pattern in _DEVICES for device in Path("/dev").glob(pattern)]


def host_sockets() -> list[Path]:
    """List the Unix sockets through which a command could have another program act for it."""
    listing = Path("/proc/net/unix").read_bytes()
    bound = {os.fsdecode(name) for name in _BOUND_SOCKET.findall(listing)}
    usable = (name for name in bound | _mounted_sockets() if os.access(name, os.W_OK))
    located = (real_path(Path(name)) for name in usable)
    spared = (*NEEDED_SOCKETS, os.environ.get("CUDA_MPS_PIPE_DIRECTORY", "/tmp/nvidia-mps"), "/dev")
    return [p for p in located if p.is_socket() and not any(map(p.is_relative_to, spared))]


@cache
def _mounted_sockets() -> set[str]:
    """Find the sockets mounted into a container, which the kernel's list leaves out."""
    found = {str(path) for depth in ("*", "*/*") for path in Path("/run").glob(depth)}
    found.add(os.environ.get("SSH_AUTH_SOCK", ""))
    return {name for name in found if os.access(name, os.W_OK) and Path(name).is_socket()}
