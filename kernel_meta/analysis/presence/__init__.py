"""Presence checks: proof, with no GPU, that every promised request has a kernel."""

from kernel_meta.analysis.presence.check import Check, run_check, selected_rows
from kernel_meta.analysis.presence.requirements import Requirement, read_requirements

__all__ = ["Check", "Requirement", "read_requirements", "run_check", "selected_rows"]
