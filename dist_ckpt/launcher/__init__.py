"""What `dist-ckpt resume` checks, and how it starts torchrun."""
