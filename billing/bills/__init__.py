"""The cloud's own bills: reading them, and letting them stand in for our estimates."""
