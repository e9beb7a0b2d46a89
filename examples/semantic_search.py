"""Encode questions and find the nearest passages. The table of all scores is never stored.

python examples/semantic_search.py [model]
"""

import sys

import torch
import torch.nn.functional as F
from transformers import AutoModel, AutoTokenizer

PASSAGES = [
    "The ferry left the harbour an hour late because fog had settled over the bay.",
    "To make the soup, soften two onions in butter before you add the stock.",
    "Interest rates rose again in March, and house prices began to fall.",
    "Bees tell each other where the flowers are by dancing.",
    "A compiler turns a program into instructions that the processor can run.",
    "Most of the fresh water on Earth is locked up in glaciers and ice sheets.",
]
QUESTIONS = ["Why was the boat delayed?", "How do insects communicate?", "What shall I cook?"]


@torch.no_grad()
def main(name="sentence-transformers/all-MiniLM-L6-v2"):
    tokenizer = AutoTokenizer.from_pretrained(name)
    encoder = AutoModel.from_pretrained(name, dtype=torch.float32).eval()

    def tokenize(texts):
        batch = tokenizer(texts, padding=True, return_tensors="pt")
        return batch["input_ids"], batch["attention_mask"]

    def embed(ids, mask):
        hidden = encoder(ids, attention_mask=mask).last_hidden_state
        return F.normalize((hidden * mask[..., None]).sum(1), dim=-1)

    def search(ids, mask, corpus):
        return (embed(ids, mask) @ corpus.T).topk(2)

    inputs = (*tokenize(QUESTIONS), embed(*tokenize(PASSAGES)))
    scores, found = torch.compile(search, backend="accel")(*inputs)
    torch.testing.assert_close((scores, found), tuple(search(*inputs)), rtol=1e-4, atol=1e-4)
    for question, best, numbers in zip(QUESTIONS, scores, found):
        print(question, *(f"  {s:.2f}  {PASSAGES[n]}" for s, n in zip(best, numbers)), sep="\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
