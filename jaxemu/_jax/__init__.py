"""All that leans on JAX's extension points: precision, batches in chunks, and the jitted call."""
