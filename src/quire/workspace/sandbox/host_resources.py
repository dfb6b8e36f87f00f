"""The host's resources that a sandbox opens or hides: folders, caches, devices and sockets."""

import os
import re
import tempfile
from functools import cache
from pathlib import Path

from quire.core.paths import as_path
from quire.workspace.files import real_path

# Each cache that a project gets for itself, with the variable that moves it.
_PRIVATE_CACHES = {
    "ccache": "CCACHE_DIR",
    "sccache": "SCCACHE_DIR",
    "pip": "PIP_CACHE_DIR",
    "uv": "UV_CACHE_DIR",
    "go-build": "GOCACHE",
    "npm": "npm_config_cache",
    "cuda": "CUDA_CACHE_PATH",
    "triton": "TRITON_CACHE_DIR",
    "cupy": "CUPY_CACHE_DIR",
}
_GO_MODULES = "go/pkg/mod"
# These hold installed packages, which a build needs and could not fetch again without a network.
_PACKAGE_STORES = (".cargo/registry", ".cargo/git", ".m2/repository", _GO_MODULES)
_GRADLE_PACKAGES = ".gradle/caches/modules-2"
_SHARED_CACHES = (".julia/compiled", ".julia/logs", ".gradle/caches")
_DEVICES = ("nvidia*", "dri", "kfd", "dxg", "accel", "infiniband", "cxi*", "hfi1*", "xpmem", "knem")

# User names on a cluster, and GPUs, are served through these.
NEEDED_SOCKETS = (
    "/run/nscd", "/var/lib/sss/pipes/nss", "/run/systemd/userdb", "/run/nvidia-persistenced"
)  # fmt: skip

_BOUND_SOCKET = re.compile(rb"^(?:\S+ +){7}(/.*)$", re.MULTILINE)


def temporary_folders() -> list[Path]:
    names = dict.fromkeys(("/tmp", "/var/tmp", tempfile.gettempdir()))
    return [real_path(as_path(name)) for name in filter(os.path.isdir, names)]


def build_caches(private: Path) -> tuple[list[Path], dict[str, str]]:
    """Return the caches that commands may write, and variables that move the rest to `private`.

    A cache that the user has placed with its own variable stays there.
    """
    home = Path.home()
    folders = [home / name for name in (*_PACKAGE_STORES, *_SHARED_CACHES)]
    movable = _PRIVATE_CACHES | ({} if (home / _GO_MODULES).is_dir() else {"go": "GOMODCACHE"})
    folders += [Path(os.environ.get(name, "")) for name in {*movable.values(), "GOMODCACHE"}]
    moved = {v: str(private / name) for name, v in movable.items() if not os.environ.get(v)}
    existing = [real_path(each) for each in folders if each.is_absolute() and os.path.isdir(each)]  # noqa: PTH112
    return [private, *existing], {"XDG_CACHE_HOME": str(private), **moved}


def package_stores() -> list[Path]:
    """Return the parts of the shared caches whose files no build can make again."""
    folders = [Path.home() / name for name in (*_PACKAGE_STORES, _GRADLE_PACKAGES)]
    folders.append(Path(os.environ.get("GOMODCACHE", "")))
    return [real_path(each) for each in folders if each.is_absolute() and os.path.isdir(each)]  # noqa: PTH112


def user_cache() -> Path:
    """Return the user's own cache folder, which holds downloads such as model weights."""
    return real_path(Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser())


def user_build_caches() -> list[Path]:
    """Return the known build caches in the user's own cache folder."""
    top = user_cache()
    return [top / name for name in _PRIVATE_CACHES]


def download_prefixes() -> tuple[str, ...]:
    """Return the path prefixes of the folders of downloads, where tools also keep their records."""
    return tuple(f"{folder}/" for folder in (*package_stores(), user_cache()))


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
