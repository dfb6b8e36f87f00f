"""What a compiler or linter says of a file that has just been changed."""
