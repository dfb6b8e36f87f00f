"""`open_session`: the wiring that makes a session out of the other packages."""
