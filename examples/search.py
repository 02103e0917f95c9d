"""Finds notes with an embedder, picks the best with a reranker, and answers from it."""

import sys

from hanzo_engine import Runner

NOTES = [
    "The ferry to the island leaves at 7:40 on weekdays.",
    "On Sundays the only ferry leaves at 11:15.",
    "The island's bakery is closed on Sundays.",
    "Bicycles travel free on the ferry.",
    "The lighthouse was built in 1871.",
]

question = sys.argv[1] if len(sys.argv) > 1 else "When does the boat go on a Sunday?"
embedder = Runner("sentence-transformers/all-MiniLM-L6-v2")
reranker = Runner("cross-encoder/ms-marco-MiniLM-L6-v2")
writer = Runner("HuggingFaceTB/SmolLM2-1.7B-Instruct", in_situ_quant=8)

likeness = embedder.embed(NOTES, prompt_name="document") @ embedder.embed(question, prompt_name="query")
found = [NOTES[index] for index in (-likeness).argsort()[:3]]
best = reranker.rerank(question, found)[0].document
print("Note:", best)
print(writer.chat(f"{best}\n\nAnswer from that note: {question}", temperature=0, max_tokens=60))
