"""A library of Triton kernels that knows nothing of artifact-loader."""
