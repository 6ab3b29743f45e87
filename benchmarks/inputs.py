"""Real text and a real picture, from packages that are installed anyway. Errors of quantisation depend on the data."""

from pydoc_data.topics import topics

import torch
import transformers
from matplotlib import cbook
from PIL import Image

_TOPICS = ["objects", "execmodel", "exceptions", "types", "naming", "truth", "typesmodules", "debugger"]
"""Parts of Python's manual that are mostly prose."""


def text(checkpoint: str, batch: int, length: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Token ids and their attention mask. Every row but the first ends in padding."""
    tokenizer = transformers.AutoTokenizer.from_pretrained(checkpoint)
    ids, mask = torch.zeros(2, batch, length, dtype=torch.long)
    for row, count in enumerate(torch.linspace(length, max(length // 4, 1), batch).round().int().tolist()):
        found = tokenizer(" ".join(topics[_TOPICS[row]].split()), truncation=True, max_length=count).input_ids
        ids[row, : len(found)], mask[row, : len(found)] = torch.tensor(found), 1
    return ids.clone(), mask.clone()


def picture(checkpoint: str, height: int, width: int) -> torch.Tensor:
    """Matplotlib's sample photograph, normalised as the model expects."""
    image = Image.open(cbook.get_sample_data("grace_hopper.jpg", asfileobj=False)).resize((width, height))
    processor = transformers.AutoImageProcessor.from_pretrained(checkpoint)
    whole = {"do_center_crop": False} if getattr(processor, "do_center_crop", False) else {}
    return processor(image, do_resize=False, return_tensors="pt", **whole).pixel_values.contiguous()
