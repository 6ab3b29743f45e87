"""Index and element expressions, and each op's definition in them."""
