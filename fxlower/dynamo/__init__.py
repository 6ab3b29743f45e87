"""The entries that go through `torch.compile`: the backend, `fxlower.compile` and `fxlower.stats`."""
