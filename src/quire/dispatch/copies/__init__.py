"""The copies of a project on a node that has a `workdir`: the way there, and the way back."""

from quire.dispatch.copies.holds import SentTree
from quire.dispatch.copies.merging import MergeResult
from quire.dispatch.copies.node_copy import NodeCopy

__all__ = ["MergeResult", "NodeCopy", "SentTree"]
