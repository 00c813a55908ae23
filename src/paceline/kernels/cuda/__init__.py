"""The back end for NVIDIA GPUs: cuBLAS through PyTorch, and Triton."""
