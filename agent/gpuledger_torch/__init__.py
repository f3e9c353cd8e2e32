"""Helpers for a training script."""
