"""Checkpoints that other tools wrote: safetensors, `torch.save` files and stock DCP folders."""
