"""What a new pin changes: in the entries, in the answers to requests and in how they are called."""

from kernel_meta.analysis.diff.changes import Change, FamilyDiff
from kernel_meta.analysis.diff.family import compare_tables

__all__ = ["Change", "FamilyDiff", "compare_tables"]
