"""From FX graphs to core graphs."""
