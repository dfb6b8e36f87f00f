"""A SQLite mirror of the receipts and their ledger entries, which can always be rebuilt."""
