"""Ways to see, check and ship what was compiled."""
