"""What `djl-llm bench` measures, and how."""
