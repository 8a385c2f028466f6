"""Moved."""

from artifact_loader.store.index import Inventory

__all__ = ["Inventory"]
