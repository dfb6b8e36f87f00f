"""Import of the files and sessions that other agents have stored."""
