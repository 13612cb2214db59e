"""Compare our speed with that of our peers: llama.cpp, OpenVINO, transformers and DJL's stock handler."""
