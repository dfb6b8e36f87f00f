"""Slash commands, footer gauges and live panels. Every module here is found by `app.registry`."""
