"""Helpers with which a workload fits itself to what it was given. None needs another."""
