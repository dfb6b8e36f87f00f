"""The models that the embedded server can fetch by name."""

from quire.core.records import Record


class HubModel(Record, frozen=True):
    """A model on the Hugging Face hub: one GGUF file, or the files of a checkpoint to convert."""

    repository: str
    window: int
    files: tuple[str, ...]


DEFAULT_MODEL = "qwen3.5-4b"
FALLBACK_MODEL = "smollm3-3b"

_SMOLLM2 = ("config.json", "tokenizer.json", "tokenizer_config.json", "model.safetensors")
_SMOLLM3 = (
    "config.json",
    "tokenizer.json",
    "chat_template.jinja",
    "model-00001-of-00002.safetensors",
    "model-00002-of-00002.safetensors",
)

EMBEDDED_MODELS = {
    DEFAULT_MODEL: HubModel("unsloth/Qwen3.5-4B-GGUF", 32_768, ("Qwen3.5-4B-Q4_K_M.gguf",)),
    FALLBACK_MODEL: HubModel("HuggingFaceTB/SmolLM3-3B", 16_384, _SMOLLM3),
    "smollm2-1.7b": HubModel("HuggingFaceTB/SmolLM2-1.7B-Instruct", 8_192, _SMOLLM2),
    "smollm2-135m": HubModel("HuggingFaceTB/SmolLM2-135M-Instruct", 8_192, _SMOLLM2),
}
