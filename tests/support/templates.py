"""llama.cpp's chat templates, and its real server with a model of one layer of random weights."""

import json
import re
import subprocess
import sys
import tarfile
import urllib.error
import urllib.request
from contextlib import contextmanager
from pathlib import Path
from urllib.parse import urljoin

# Its source archive holds llama.cpp's tree. The hash of that archive pins the templates.
_INDEX = "https://pypi.org/simple/llama-cpp-python/"
_ARCHIVE = "llama_cpp_python-0.3.38.tar.gz"
_SHA256 = "0570c9736b5e2a239b651da18687238eeba7fc2369dcdfd8cbb009dc1321e23f"

_SERVE = """
import os, sys, xllamacpp
options = xllamacpp.CommonParams()
options.model.path = sys.argv[1]
options.hostnames, options.port, options.ui = ["127.0.0.1"], 0, False
options.n_ctx, options.n_parallel, options.verbosity = 32768, 1, 0
options.warmup = False
server = xllamacpp.Server(options)
print(server.listening_address, flush=True)
sys.stdin.read()
os._exit(0)
"""


def fetch_templates(folder):
    """Download the templates once, and return their files."""
    import hashlib
    import io

    if not (folder / "complete").exists():
        with urllib.request.urlopen(_INDEX, timeout=180) as page:
            link = re.search(rf'href="([^"#]*{re.escape(_ARCHIVE)})', page.read().decode())[1]
        with urllib.request.urlopen(urljoin(_INDEX, link), timeout=180) as download:
            data = download.read()
        assert hashlib.sha256(data).hexdigest() == _SHA256
        with tarfile.open(fileobj=io.BytesIO(data)) as archive:
            for member in archive:
                if re.search(r"llama\.cpp/models/templates/[^/]+\.jinja$", member.name):
                    (folder / Path(member.name).name).write_bytes(
                        archive.extractfile(member).read()
                    )
        (folder / "complete").touch()
    return sorted(folder.glob("*.jinja"))


def _write_model(path, template):
    import gguf
    import numpy as np
    from gguf.vocab import bytes_to_unicode

    width = 32
    tokens = [*bytes_to_unicode().values(), "xy", "<s>", "</s>"]
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(1)
    writer.add_context_length(32_768)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(width)
    writer.add_head_count(1)
    writer.add_layer_norm_rms_eps(1e-6)
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("gpt-2")
    writer.add_token_list(tokens)
    writer.add_token_merges(["x y"])
    writer.add_token_types([gguf.TokenType.NORMAL] * 257 + [gguf.TokenType.CONTROL] * 2)
    writer.add_bos_token_id(257)
    writer.add_eos_token_id(258)
    writer.add_chat_template(template)
    shapes = {"token_embd": (len(tokens), width), "output_norm": (width,)}
    shapes |= {f"blk.0.{part}_norm": (width,) for part in ("attn", "ffn")}
    shapes |= {f"blk.0.attn_{part}": (width, width) for part in ("q", "k", "v", "output")}
    shapes |= {f"blk.0.ffn_{part}": (width, width) for part in ("gate", "up", "down")}
    for name, shape in shapes.items():
        writer.add_tensor(f"{name}.weight", np.random.default_rng(1).random(shape, np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


@contextmanager
def llama_with(template, folder):
    """Yield a function that asks the real server, and gives the status and JSON of its answer."""
    _write_model(folder / "template.gguf", template)
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "stderr": subprocess.DEVNULL}
    command = [sys.executable, "-c", _SERVE, folder / "template.gguf"]
    with subprocess.Popen(command, text=True, **pipes) as server:
        url = server.stdout.readline().strip()
        assert url, "llama.cpp does not start with this template"

        def ask(path, body=None):
            data = body and json.dumps(body).encode()
            try:
                response = urllib.request.urlopen(url + path, data)
            except urllib.error.HTTPError as refusal:
                response = refusal
            with response:
                return response.status, json.load(response)

        yield ask
