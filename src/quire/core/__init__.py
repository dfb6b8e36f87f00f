"""The types and pure functions that every other package shares. Nothing here performs I/O."""
