"""The tools that lowerings share."""
