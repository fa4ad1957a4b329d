"""What the adapters for Lightning, Accelerate and transformers are made of."""
