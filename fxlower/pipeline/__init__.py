"""The stages of a compilation, put together."""
