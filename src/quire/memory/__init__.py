"""Tasks, notes, handoffs and lessons, with their plugins and their tool."""
