"""The chat protocols: OpenAI's Chat Completions, and Ollama's variant of it."""
