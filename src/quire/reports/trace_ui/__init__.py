"""`quire trace ui`: read-only pages, with no script and nothing to fetch."""
