# Installs the wheel beside this script, with Python $1. It adds nothing to the task's PATH.
set -euo pipefail
cd "$(dirname "$0")"
umask 022
export UV_NO_CONFIG=1 UV_NO_CACHE=1 UV_PYTHON_INSTALL_DIR="$PWD/python" PATH="$PATH:$PWD/uv"
command -v uv >/dev/null ||
    curl -LsSf https://astral.sh/uv/install.sh | UV_UNMANAGED_INSTALL="$PWD/uv" sh
uv venv --quiet --no-project --python "$1" venv
uv pip install --quiet --python venv/bin/python --constraint constraints.txt ./quire-*.whl
chmod -R a+rX .
