from django.apps import AppConfig


class FleetConfig(AppConfig):
    name = "fleet"

    def ready(self) -> None:
        from core import attention
        from fleet import admission, control, problems
        from fleet.launching import budgeting

        for source in problems.SOURCES:
            attention.register(source)
        admission.on_reconsider(control.hasten_held)
        admission.on_reconsider(budgeting.hasten_held)
