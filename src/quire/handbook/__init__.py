"""What a project tells the model: `AGENTS.md`, rules and the wiki, and drafting them."""
