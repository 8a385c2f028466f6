"""What reviewers and C++ hosts derive from tables, with no GPU."""
