"""What a command proves: which runner it was, how much it ran, and on what."""
