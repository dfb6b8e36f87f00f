"""The session, the loop and the gate. Start with `turn.py`, and then `gate.py`."""
