"""Moved."""

from artifact_loader.store.index import index_of

__all__ = ["index_of"]
