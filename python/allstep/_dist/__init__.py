"""Starting ranks, and what they do together outside a step."""
