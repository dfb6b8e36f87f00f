"""Proof of work done: receipts, commit trailers, findings and the trace."""
