"""From a schedule to an artifact, through LLVM and the disk cache."""
