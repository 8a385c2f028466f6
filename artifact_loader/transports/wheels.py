"""Moved."""

DATA_FOLDER = "artifact_loader_data"
