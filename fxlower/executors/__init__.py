"""The executors. `choice` finds one by name, and `protocol` says what they have in common."""
