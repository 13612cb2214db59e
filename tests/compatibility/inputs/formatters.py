"""A user's formatters, as docs/python.md shows them."""

from handlers import input_formatter, output_formatter


@input_formatter
def read_question(payload, tokenizer=None, **kwargs):
    return {"messages": [{"role": "user", "content": payload["question"]}], "temperature": 0}


@output_formatter
def keep_the_answer(reply):
    return {"answer": reply["choices"][0]["message"]["content"]}
