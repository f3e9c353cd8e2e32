"""The company's training runs. Their jobs are simulated, and the real scheduler places them."""
