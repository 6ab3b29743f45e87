"""The file of a saved program. docs/format.md specifies it."""
