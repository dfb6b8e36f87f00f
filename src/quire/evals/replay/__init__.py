"""Replay: the live fold, planner and summary cut, run over recorded or synthetic sessions."""
