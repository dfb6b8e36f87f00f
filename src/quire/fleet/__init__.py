"""Workers: recipes, result contracts, the protocol, and plans with their scheduler."""
