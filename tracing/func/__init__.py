"""The tracing side of `eg.func`: transformations of functions, with the signatures of `torch.func`."""
