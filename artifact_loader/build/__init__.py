"""From a family.toml and its sources to checked binaries."""
