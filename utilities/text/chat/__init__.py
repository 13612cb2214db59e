"""Turn a conversation into a prompt with the model's chat template, and lose none of it."""
