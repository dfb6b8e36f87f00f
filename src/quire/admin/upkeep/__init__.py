"""Removing what Quire stores, and upgrading or removing Quire itself."""
