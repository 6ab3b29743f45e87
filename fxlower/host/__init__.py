"""All that depends on the operating system. It needs nothing but the standard library."""
