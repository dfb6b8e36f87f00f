"""Fleet contracts: reading one, ordering its steps, running it and keeping its log."""
