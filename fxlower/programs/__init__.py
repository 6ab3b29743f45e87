"""Programs that run without Dynamo: from `fxlower.lower`, and from a file."""
