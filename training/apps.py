from django.apps import AppConfig


class TrainingConfig(AppConfig):
    name = "training"

    def ready(self) -> None:
        from core import attention
        from training import problems

        attention.register(problems.troubled_runs)
