"""`quire fleet install`: putting this Quire on a node that has no network."""
