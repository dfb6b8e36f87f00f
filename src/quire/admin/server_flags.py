"""What to change on each kind of server when `quire targets check` finds something lacking."""

from typing import Literal

Lack = Literal["tool_parser", "template", "cache", "vision", "window"]

_AIMS: dict[Lack, str] = {
    "tool_parser": "For native tool calls",
    "template": "For a chat template that shows tools, calls and results",
    "cache": "For a prefix cache that is used and reported",
    "vision": "For images",
    "window": "For a window of 32,768 tokens or more",
}
_ANYWHERE: dict[Lack, str] = {
    "tool_parser": "use a model that is trained for them, and turn on its server's parser",
    "template": "give the server such a template, or use a model that has one",
    "cache": "look for such an option of the server. Some keep a cache and do not report it",
    "vision": "use a model that can see, or set capabilities.vision to false",
    "window": "load the model with one, and raise capabilities.contextWindow if it is set",
}
_FLAGS: dict[str, dict[Lack, str]] = {
    "llamacpp": {
        "tool_parser": "--jinja, and a model that is trained for them",
        "template": "--chat-template-file FILE, if there is one for this model",
        "cache": "--cache-prompt, and --swa-full if the model has a sliding window",
        "vision": "--mmproj FILE",
        "window": "--ctx-size 32768 for each of its --parallel slots",
    },
    "vllm": {
        "tool_parser": "--enable-auto-tool-choice --tool-call-parser NAME",
        "template": "--chat-template FILE",
        "cache": "--enable-prefix-caching --enable-prompt-tokens-details",
        "vision": "--limit-mm-per-prompt '{\"image\": 8}'",
        "window": "--max-model-len 32768",
    },
    "sglang": {
        "tool_parser": "--tool-call-parser NAME",
        "template": "--chat-template FILE",
        "cache": "--enable-cache-report",
        "vision": "--enable-multimodal",
        "window": "--context-length 32768",
    },
}


def remedy_for(lack: Lack, runtime: str | None) -> str:
    flags = _FLAGS.get(runtime or "")
    return f"{_AIMS[lack]}, {f'start the server with {flags[lack]}' if flags else _ANYWHERE[lack]}."
