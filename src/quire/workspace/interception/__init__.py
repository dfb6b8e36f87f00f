"""Pausing a command's system calls that change files, so that the files can be saved first.

It uses seccomp user notification, which needs Linux 5.5 and no privilege. A guard can refuse
calls too. That stops ordinary programs, but not one that changes a path while its call is paused.
"""
