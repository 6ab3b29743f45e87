"""A torch.compile backend for CPUs."""
