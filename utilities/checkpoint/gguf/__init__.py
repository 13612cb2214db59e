"""Load GGUF files, by describing each as an ordinary checkpoint's folder. The weights stay where they are.

folder.py     writes that folder, once: the only step that parses GGUF
reader.py     the parser that it uses
config.py     its config.json, and transformers' name for each tensor
tokenizer.py  its tokenizer.json and tokenizer_config.json
tensors.py    reads the tensors, by the folder's index of them
"""
