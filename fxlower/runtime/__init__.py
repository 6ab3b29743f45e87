"""Loads artifacts and runs them on arrays. Nothing here imports torch, sympy or a code generator."""
