"""The training loop, its schedule and checkpoints, finetuning, and fitting without gradients."""
