"""Adapting requests to a server, from what it refuses and from the prompt that it renders."""
