"""What scripts/gpu-check.sh runs."""
