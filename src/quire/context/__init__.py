"""The model's context: the working set, and its eviction, summaries and recall."""
