"""Text in and out of the model: the tokenizer, chat templates, grammars, detokenizing and tool calls."""
