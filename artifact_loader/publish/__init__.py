"""From checked binaries to blocks and a table in a store, and a pin in a manifest."""
