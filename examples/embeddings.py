"""Rank sentences by how close they are in meaning to a question: python examples/embeddings.py [QUESTION]"""

import argparse

from sentence_transformers import SentenceTransformer

import fxlower

SENTENCES = [
    "Knead the dough, let it rise, and bake it for half an hour.",
    "The night train to Vienna leaves from platform nine.",
    "Fusing two loops saves a pass over memory.",
    "Tomato plants want sun and steady watering.",
]

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("question", nargs="?", default="How do I make bread?")
parser.add_argument("--precision", choices=["exact", "bfloat16", "int8", "int4"], default="exact")
arguments = parser.parse_args()

model = SentenceTransformer("sentence-transformers/all-MiniLM-L6-v2", device="cpu")
fxlower.compile(model, precision=arguments.precision)

embeddings = model.encode([arguments.question, *SENTENCES])
scores = model.similarity(embeddings[:1], embeddings[1:])[0].tolist()
for score, sentence in sorted(zip(scores, SENTENCES, strict=True), reverse=True):
    print(f"{score:5.2f}  {sentence}")
