"""The `gpuledger-run` command. It runs on laptops too, so nothing here may need Linux or NVML."""
