"""A typed builder of vector loops, and the arithmetic inside them."""
