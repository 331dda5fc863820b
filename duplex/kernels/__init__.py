"""Triton kernels (`triton/`), their plain PyTorch twins, and the operators that choose between them (`ops`)."""
