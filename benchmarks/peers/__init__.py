"""Our speed beside llama.cpp, OpenVINO, transformers and DJL's stock handler: python -m benchmarks.peers --help"""
