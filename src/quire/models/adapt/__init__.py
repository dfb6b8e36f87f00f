"""Fitting requests to a server, by what it refuses and by the prompt that it renders."""
