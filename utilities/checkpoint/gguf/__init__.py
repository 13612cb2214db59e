"""Load GGUF files, by describing each as an ordinary checkpoint's folder. The weights stay where they are.

folder.py       writes that folder, once: the only step that parses GGUF
reader.py       the parser that it uses
model.py        a file's settings and tensors, as an architecture reads them
architecture.py how an architecture is declared, and the config.json and the index that follow from that
architectures/  the declarations
tokenizer.py    the folder's tokenizer.json and tokenizer_config.json
tensors.py      reads the tensors, by the folder's index of them
"""
