"""The back end for CPUs: TIR to LLVM, and the threads that the kernels run on."""
