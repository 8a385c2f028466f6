"""Moved."""

from artifact_loader.store.index import wanted_index

__all__ = ["wanted_index"]
