from training.admin import policy, pools, runs

__all__ = ["policy", "pools", "runs"]
