"""Pausing a command's system calls that change files, so that the files can be saved first.

It uses seccomp user notification, which needs Linux 5.5 and no privilege. It is no security
boundary, and need not be: the sandbox is one.
"""
