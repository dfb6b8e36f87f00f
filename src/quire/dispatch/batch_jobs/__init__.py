"""Batch jobs: commands that a node's scheduler runs, and that outlive Quire.

A job has a record on this machine, and a folder on its node, in which it writes its own log and
exit status. Any Quire can take it up from those two.
"""
