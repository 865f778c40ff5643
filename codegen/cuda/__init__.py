"""From a GPU schedule to CUDA source, by TVM, and from that to machine code, by NVRTC."""
