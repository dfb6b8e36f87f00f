"""Undo: saving files just before the agent changes them, and putting them back.

`recorder` gives each call a span in its turn's `log`. A command's writes are intercepted, and
`saver` saves each file first. Where that cannot be had, `scanner` takes snapshots around the call
instead. `changes` folds either into what a turn did, and `moves` undoes and redoes that.
"""
