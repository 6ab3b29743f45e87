"""From a graph to a list of kernels: fusion, the choice of kernel, and the memory plan."""
