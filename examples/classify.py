"""Name what is in some pictures: python examples/classify.py IMAGE [IMAGE ...]"""

import argparse

import torch
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForImageClassification

NAME = "microsoft/resnet-50"

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("images", nargs="+", type=Image.open)
parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
arguments = parser.parse_args()

processor = AutoImageProcessor.from_pretrained(NAME)
model = AutoModelForImageClassification.from_pretrained(NAME).eval()
compiled = torch.compile(model, backend="fxlower", options={"precision": arguments.precision})

for image in arguments.images:
    with torch.no_grad():
        logits = compiled(**processor(image.convert("RGB"), return_tensors="pt")).logits
    print(image.filename)
    for probability, label in zip(*logits[0].softmax(0).topk(3), strict=True):
        print(f"  {probability:6.1%}  {model.config.id2label[int(label)]}")
