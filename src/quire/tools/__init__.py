"""The built-in tools, a module each."""
