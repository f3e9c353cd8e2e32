from django.apps import AppConfig


class BillingConfig(AppConfig):
    name = "billing"

    def ready(self) -> None:
        from billing import alerts
        from billing.bills import problems
        from billing.metering import meter
        from core import attention
        from fleet import cost_facts

        cost_facts.on_change(meter.request)
        attention.register(alerts.budgets_in_trouble)
        attention.register(problems.troubled_exports)
        from importlib import import_module

        for module in import_module("gpuledger.wiring").MODULES:
            module.ready()
