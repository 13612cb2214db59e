"""Answer questions from a folder of documents: embed them, search, rerank the best, and have a chat model answer.

    python rag.py "When is breakfast served?" [--documents FOLDER] [--url http://127.0.0.1:8080]

All three models are behind one URL. Each request names its model, as it would at OpenAI.
"""

import argparse
import os
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from openai import OpenAI

TEXTS_PER_REQUEST = 256
CANDIDATES = 20  # how many passages the search gives the reranker
PASSAGES = 2  # how many of those the chat model reads


def read_passages(folder: Path) -> list[str]:
    """Return the paragraphs of the folder's text files."""
    texts = [file.read_text(encoding="utf-8-sig") for file in sorted(folder.glob("*.txt"))]
    return [" ".join(paragraph.split()) for text in texts for paragraph in text.split("\n\n") if paragraph.strip()]


def embed(client: OpenAI, texts: list[str]) -> np.ndarray:
    """Return a vector of length 1 for each text."""
    vectors = []
    for start in range(0, len(texts), TEXTS_PER_REQUEST):
        reply = client.embeddings.create(model="embedder", input=texts[start : start + TEXTS_PER_REQUEST])
        vectors += [item.embedding for item in reply.data]
    return np.array(vectors) / np.linalg.norm(vectors, axis=1, keepdims=True)


def retrieve(client: OpenAI, question: str, passages: list[str], index: np.ndarray) -> list[str]:
    """Return the passages that best answer the question, the best first."""
    similarities = index @ embed(client, [question])[0]
    candidates = [passages[number] for number in np.argsort(-similarities)[:CANDIDATES]]
    body = {"model": "reranker", "query": question, "documents": candidates, "top_n": PASSAGES}
    reply = client.post("/rerank", body=body, cast_to=object)  # OpenAI's client has no method for it
    return [candidates[result["index"]] for result in reply["results"]]


def answer(client: OpenAI, question: str, passages: list[str]) -> Iterator[str]:
    """Yield the answer as it is written."""
    prompt = "\n\n".join([*reversed(passages), f"Answer from the text above, in one sentence. {question}"])
    messages = [{"role": "user", "content": prompt}]
    stream = client.chat.completions.create(model="chat", messages=messages, temperature=0, max_tokens=100, stream=True)
    for chunk in stream:
        yield chunk.choices[0].delta.content or ""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question")
    parser.add_argument("--documents", type=Path, default=Path(__file__).with_name("documents"))
    parser.add_argument("--url", default="http://127.0.0.1:8080")
    arguments = parser.parse_args()

    passages = read_passages(arguments.documents)
    if not passages:
        parser.error(f"{arguments.documents} has no .txt file with text in it")
    api_key = os.environ.get("LLM_HANDLERS_API_KEY", "unused").split(",")[0]
    client = OpenAI(base_url=f"{arguments.url}/invocations", api_key=api_key)
    sources = retrieve(client, arguments.question, passages, embed(client, passages))
    for text in answer(client, arguments.question, sources):
        print(text, end="", flush=True)
    print("\n\nSources:", *sources, sep="\n- ")


if __name__ == "__main__":
    main()
