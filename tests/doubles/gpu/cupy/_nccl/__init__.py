"""What is behind `cupy.cuda.nccl`."""
