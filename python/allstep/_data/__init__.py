"""The sampler and the loader: which samples a rank reads, and where a job is in its data."""
