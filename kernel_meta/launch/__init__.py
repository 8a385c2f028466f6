"""Launch descriptions: how a call's arguments become a request, a grid and kernel parameters.

The checks return plain JSON that passes them again unchanged. docs/launch.md is the reference.
"""

from kernel_meta.launch.call import check_call, size_names
from kernel_meta.launch.description import check_launch
from kernel_meta.launch.scope import check_guard

__all__ = ["check_call", "check_guard", "check_launch", "size_names"]
