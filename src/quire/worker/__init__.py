"""`quire worker`: the process that runs one worker, or one command on a node."""
