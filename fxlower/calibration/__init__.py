"""Rounds weights so as to cancel their errors on example calls."""
