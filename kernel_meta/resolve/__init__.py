"""Choosing the entry for a request, and explaining a miss."""
