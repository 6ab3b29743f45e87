"""From a core graph to an artifact: its runs, the steps between them, and its signature."""
