"""What past sessions used, read from their ledgers and the audit log."""
