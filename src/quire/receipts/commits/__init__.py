"""Commit provenance: trailers that follow from evidence, and receipts that travel."""
