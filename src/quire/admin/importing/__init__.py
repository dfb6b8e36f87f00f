"""Taking in what other agents have stored."""
