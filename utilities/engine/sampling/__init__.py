"""Choose each next token: a request's sampling state, and the samplers that apply it to logits."""
