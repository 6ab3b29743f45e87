"""Lowerings of aten ops, a file per family. Importing this package registers them all."""
