"""The kinds of block that layers are made of, one to a file. base.py says what each must do."""
