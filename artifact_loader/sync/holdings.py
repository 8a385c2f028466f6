"""Moved."""

from artifact_loader.sync.audit import Holdings

__all__ = ["Holdings"]
