"""Slash commands, footer items and live panels. `chat.registry` finds every module here."""
