"""Model access: targets, a client for each wire protocol, server APIs and the embedded model."""
