"""Has Dynamo trace only the first few of a model's equal blocks. docs/architecture.md says why that is sound."""

from fxlower.frontend.torch_private.replay.blocks import repeating_blocks

__all__ = ["repeating_blocks"]
