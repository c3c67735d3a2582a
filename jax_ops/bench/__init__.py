"""The benchmark. Run it as `python -m jax_ops.bench`; nothing in it is for importing."""
