"""The operations that the decoder is written against (`interface`), and the three back ends that implement them."""
