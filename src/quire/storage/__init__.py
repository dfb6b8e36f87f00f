"""Files that survive a crash: atomic saves, logs, locks, YAML and JSON, and tables on disk."""
