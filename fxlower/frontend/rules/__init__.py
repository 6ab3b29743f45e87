"""What a lowering is, and the tools that lowerings share."""
