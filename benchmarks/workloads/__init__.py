"""The speed of the uses other than serving chat: data sets, embeddings and JumpStart scripts."""
