"""Files that survive a crash: atomic saves, locks, YAML documents and tables on disk."""
