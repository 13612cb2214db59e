"""The C++ back end: `csrc` holds the kernels, and the modules here build, load and drive them."""
