"""Exact reasoning about which calls get which entry, and whether they then launch."""
