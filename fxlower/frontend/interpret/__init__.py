"""From an aten graph to a core graph, node by node."""
