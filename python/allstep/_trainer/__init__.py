"""The Python half of the trainer: the models, tasks and tokenizers that a config names."""
