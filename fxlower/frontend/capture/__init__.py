"""From Dynamo's graph, or an exported program, to functional aten graphs."""
