"""Running the live fold, planner and summary cut over recorded or synthetic sessions."""
