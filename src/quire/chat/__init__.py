"""The interactive controller and its slash commands, for the terminal and for editors."""
