"""The downloader's process: it gets a GGUF file from the hub, or converts a checkpoint to one.

Its arguments are the folder and a model's name. Each report is a line of JSON.
"""

import fcntl
import io
import json
import os
import shutil
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

import gguf
import httpx2
import numpy as np
from huggingface_hub import constants, hf_hub_download
from huggingface_hub.errors import EntryNotFoundError
from numpy.typing import NDArray
from tqdm import tqdm

from quire.core.errors import QuireError, describe_error
from quire.core.events import Progress
from quire.core.records import to_json
from quire.core.text import MB, one_line
from quire.models.embedded.catalog import EMBEDDED_MODELS
from quire.models.embedded.fetching import FetchFailed, weights_file
from quire.settings.proxies import normalise_proxy_variables, proxy_for

_QUANTISED = gguf.GGMLQuantizationType.Q8_0
# By the checkpoint's model_type: llama.cpp's architecture, and its name for the pre-tokenizer.
_FAMILIES = {
    "llama": (gguf.MODEL_ARCH.LLAMA, "smollm"),
    "smollm3": (gguf.MODEL_ARCH.SMOLLM3, "smaug-bpe"),
}


class HubError(QuireError):
    """A failure to download a file. `was_refused` means that the hub answered, and said no."""

    def __init__(self, repository: str, error: Exception) -> None:
        cause = error.__cause__ or error
        status = getattr(getattr(cause, "response", None), "status_code", None)
        self.was_refused = status in (401, 403, 404, 451)
        self.cause = f"HTTP {status}" if status else one_line(str(cause), 200).rstrip(".")
        super().__init__(
            f"Cannot download {repository} from Hugging Face ({self.cause}). "
            "Check the connection, or pass a file with --model PATH.gguf."
        )


def main() -> None:
    reports = os.dup(1)
    os.dup2(2, 1)  # whatever the libraries print goes to the log

    def report(message: Progress | FetchFailed) -> None:
        os.write(reports, to_json(message) + b"\n")

    try:
        _fetch(Path(sys.argv[1]), sys.argv[2], report)
    except HubError as error:
        report(FetchFailed(str(error), error.cause if error.was_refused else None))
    except OSError as error:
        report(FetchFailed(f"Cannot download {sys.argv[2]}. {describe_error(error)}."))
    except (QuireError, RuntimeError) as error:
        report(FetchFailed(str(error)))


def _fetch(folder: Path, name: str, report: Callable[[Progress], None]) -> None:
    path = weights_file(folder, name)
    listed = EMBEDDED_MODELS[name]
    staging = folder / f"{name}.partial"
    folder.mkdir(parents=True, exist_ok=True)
    with (folder / ".lock").open("w") as lock:
        with suppress(OSError):  # some cluster file systems have no locks
            fcntl.flock(lock, fcntl.LOCK_EX)
        if path.exists():
            return
        for file in listed.files:
            _download(listed.repository, file, staging, report)
        made = staging / listed.files[0]
        if made.suffix != ".gguf":
            made = staging / "converted.gguf"
            _convert_to_gguf(staging, made, lambda *at: report(Progress(f"Converting {name}", *at)))
        made.replace(path)
        shutil.rmtree(staging)


def _download(
    repository: str, file: str, staging: Path, report: Callable[[Progress], None]
) -> None:
    class ProgressBar(tqdm):  # type: ignore[misc]
        def __init__(self, *args: Any, **options: Any) -> None:
            options.pop("name", None)
            super().__init__(*args, **options | {"file": io.StringIO(), "disable": False})

        def display(self, *_: Any, **__: Any) -> None:
            if (self.total or 0) > 16 * MB:
                report(Progress(f"Downloading {repository}", int(self.n), int(self.total)))

    proxy_for(constants.ENDPOINT)  # which raises if the one that applies is unusable
    normalise_proxy_variables()
    try:
        hf_hub_download(repository, file, local_dir=staging, tqdm_class=ProgressBar)
    except (EntryNotFoundError, httpx2.HTTPError) as error:
        raise HubError(repository, error) from None


def _convert_to_gguf(source: Path, target: Path, progress: Callable[[int, int], None]) -> None:
    """Convert a SmolLM checkpoint from safetensors to 8-bit GGUF, a tensor at a time."""
    config = json.loads((source / "config.json").read_bytes())
    architecture, pre_tokenizer = _FAMILIES[config["model_type"]]
    writer = gguf.GGUFWriter(target, gguf.MODEL_ARCH_NAMES[architecture])
    _add_metadata(writer, config)
    _add_vocabulary(writer, config, json.loads((source / "tokenizer.json").read_bytes()))
    writer.add_tokenizer_pre(pre_tokenizer)
    writer.add_chat_template(_chat_template(source))

    names = gguf.get_tensor_name_map(architecture, config["num_hidden_layers"])
    heads = {"q_proj": config["num_attention_heads"], "k_proj": config["num_key_value_heads"]}
    shards = map(_map_tensors, sorted(source.glob("*.safetensors")))
    tensors = {name: raw for shard in shards for name, raw in shard.items()}
    for done, (name, raw) in enumerate(tensors.items(), start=1):
        values = (raw.astype(np.uint32) << 16).view(np.float32)  # bfloat16 is the upper half
        if count := heads.get(name.split(".")[-2]):
            # llama.cpp rotates neighbouring rows of a head; the checkpoint rotates its halves.
            halves = values.reshape(count, 2, -1, values.shape[1])
            values = halves.swapaxes(1, 2).reshape(values.shape)
        new_name = names.get_name(name, try_suffixes=(".weight",))
        assert new_name is not None, name
        if values.ndim == 1:
            writer.add_tensor(new_name, values)
        else:
            writer.add_tensor(new_name, gguf.quantize(values, _QUANTISED), raw_dtype=_QUANTISED)
        progress(done, len(tensors))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _chat_template(source: Path) -> str:
    if (file := source / "chat_template.jinja").exists():
        return file.read_text(encoding="utf-8")
    return str(json.loads((source / "tokenizer_config.json").read_bytes())["chat_template"])


def _map_tensors(path: Path) -> dict[str, NDArray[np.uint16]]:
    """Map a safetensors file: an 8-byte length, that much JSON, then the data."""
    data = np.memmap(path, mode="r")
    start = 8 + int.from_bytes(data[:8].tobytes(), "little")
    index = json.loads(data[8:start].tobytes())
    index.pop("__metadata__", None)
    assert all(tensor["dtype"] == "BF16" for tensor in index.values())
    return {
        name: np.asarray(data[start:][slice(*tensor["data_offsets"])])
        .view(np.uint16)
        .reshape(tensor["shape"])
        for name, tensor in index.items()
    }


def _add_metadata(writer: gguf.GGUFWriter, config: dict[str, Any]) -> None:
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    writer.add_rope_dimension_count(config["hidden_size"] // config["num_attention_heads"])


def _add_vocabulary(
    writer: gguf.GGUFWriter, config: dict[str, Any], tokenizer: dict[str, Any]
) -> None:
    added = tokenizer["added_tokens"]
    vocabulary = tokenizer["model"]["vocab"] | {token["content"]: token["id"] for token in added}
    types = {
        token["content"]: gguf.TokenType.CONTROL
        if token["special"]
        else gguf.TokenType.USER_DEFINED
        for token in added
    }
    tokens = sorted(vocabulary, key=vocabulary.get)
    merges = tokenizer["model"]["merges"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(tokens)
    writer.add_token_types([types.get(token, gguf.TokenType.NORMAL) for token in tokens])
    writer.add_token_merges([m if isinstance(m, str) else " ".join(m) for m in merges])
    writer.add_bos_token_id(config["bos_token_id"])
    writer.add_eos_token_id(config["eos_token_id"])
    writer.add_add_bos_token(False)


if __name__ == "__main__":
    main()
