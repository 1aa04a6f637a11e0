"""Many runs as one batched model. Tensors lead with the pack dimension P."""
