"""The loader service: a read-only HTTP mirror of local stores, and a cache of remote ones."""
