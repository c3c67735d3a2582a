"""What `python -m jax_ops` runs."""
