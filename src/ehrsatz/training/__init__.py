"""The training loop: batches, devices, checkpoints and processes."""
