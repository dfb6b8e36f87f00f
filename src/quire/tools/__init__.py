"""The built-in tools, a module each. A session finds every tool that is defined here."""
