"""What a step costs in Python, which is what can keep a GPU waiting."""
