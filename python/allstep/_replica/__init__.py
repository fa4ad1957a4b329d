"""The replica, and what it watches of the model."""
