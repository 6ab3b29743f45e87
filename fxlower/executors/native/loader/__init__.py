"""Links an artifact and runs it. Nothing here imports torch, sympy or the generator."""
