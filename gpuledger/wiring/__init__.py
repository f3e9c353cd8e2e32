from importlib import import_module

MODULES = [
    import_module(f"gpuledger.wiring.{n}") for n in ("budgets", "entries", "reports", "waste")
]
