"""What only Python can tell `allstep verify`."""
