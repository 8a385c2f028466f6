"""Launch descriptions: how a call's arguments become a request, a grid and kernel parameters.

The checks return plain JSON that passes them again unchanged. docs/launch.md is the reference.
"""
