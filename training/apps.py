from django.apps import AppConfig


class TrainingConfig(AppConfig):
    name = "training"

    def ready(self) -> None:
        from billing import commitments
        from billing.waste import episodes
        from billing.waste.idle import survey
        from core import attention
        from fleet import admission
        from training import budgeting, problems, waste
        from training.pools import tending

        attention.register(problems.troubled_runs)
        admission.on_reconsider(budgeting.hasten_held)
        attention.register(problems.stuck_pools)
        admission.on_reconsider(tending.hasten_held)
        commitments.register(budgeting.admitted_work)
        episodes.register(waste.episodes)
        survey.spare(waste.machines_at_work)
