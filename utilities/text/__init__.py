"""Text in and out of the model: the tokenizer, chat prompts, grammars, detokenizing, reasoning and tool calls."""
