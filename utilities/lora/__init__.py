"""LoRA adapters: read them, serve many at once, or merge one into its base model."""
