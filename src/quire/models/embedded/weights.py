"""Getting a model's GGUF file: from the cache, from the hub, or by converting a checkpoint."""

import fcntl
import io
import json
import shutil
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

from quire.core.errors import QuireError
from quire.core.events import Notice, Progress
from quire.core.text import MB, one_line
from quire.models.embedded.catalog import DEFAULT_MODEL, EMBEDDED_MODELS, FALLBACK_MODEL
from quire.models.embedded.launch import Report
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


class ModelStore:
    """The folder of downloaded models. One that is there is used without any network."""

    def __init__(self, folder: Path, report: Callable[[Report], None]) -> None:
        self._folder = folder
        self._report = report

    def obtain(self, model: str | None) -> tuple[str, Path]:
        """Return the name and file of a listed model, a user's file, or the default."""
        if model in EMBEDDED_MODELS:
            return model, self._fetch(model)
        if model is not None:
            return Path(model).stem, Path(model)
        why = f"{DEFAULT_MODEL} is not downloaded (--model {DEFAULT_MODEL} tries again)"
        if self._path(DEFAULT_MODEL).exists() or not self._path(FALLBACK_MODEL).exists():
            try:
                return DEFAULT_MODEL, self._fetch(DEFAULT_MODEL)
            except HubError as error:
                if not error.was_refused:
                    raise
                why = (
                    f"Hugging Face refused {EMBEDDED_MODELS[DEFAULT_MODEL].repository} "
                    f"({error.cause})"
                )
        self._report(Notice("warning", f"{why}. Using {FALLBACK_MODEL}, which is weaker."))
        return FALLBACK_MODEL, self._fetch(FALLBACK_MODEL)

    def _path(self, name: str) -> Path:
        return self._folder / f"{name}.gguf"

    def _fetch(self, name: str) -> Path:
        path = self._path(name)
        listed = EMBEDDED_MODELS[name]
        if path.exists():
            return path
        staging = self._folder / f"{name}.partial"
        self._folder.mkdir(parents=True, exist_ok=True)
        with (self._folder / ".lock").open("w") as lock:
            with suppress(OSError):  # some cluster file systems have no locks
                fcntl.flock(lock, fcntl.LOCK_EX)
            if path.exists():
                return path
            for file in listed.files:
                self._download(listed.repository, file, staging)
            made = staging / listed.files[0]
            if made.suffix != ".gguf":
                made = staging / "converted.gguf"
                label = f"Converting {name}"
                _convert_to_gguf(staging, made, lambda *at: self._report(Progress(label, *at)))
            made.replace(path)
            shutil.rmtree(staging)
        return path

    def _download(self, repository: str, file: str, staging: Path) -> None:
        report = self._report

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
