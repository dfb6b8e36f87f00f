"""llama.cpp in a shared process. Only it and the downloader import the `local` extra."""
