"""The native executor: a code generator over the core graph, through LLVM. `executor` is its entry."""
