from billing.admin import bills, budgets, entries, ledger, reports, waste

__all__ = ["bills", "budgets", "entries", "ledger", "reports", "waste"]
