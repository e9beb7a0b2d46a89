"""A torch.compile backend that fuses through topk, amax, select and matmul."""
