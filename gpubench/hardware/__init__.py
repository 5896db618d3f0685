"""Machine facts, GPU discovery and the resource sampler."""
