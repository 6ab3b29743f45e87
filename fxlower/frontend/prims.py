"""Lowerings of prims ops."""
