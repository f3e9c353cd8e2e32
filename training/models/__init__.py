from training.models.attempts import Attempt, Job, Outcome, Runner
from training.models.predictions import Prediction
from training.models.records import LogChunk, ProgressPoint, TimelineEntry
from training.models.runs import CodeUpload, Priority, Run, RunMarket, RunState
from training.models.stalls import Stall

__all__ = [
    "Attempt",
    "CodeUpload",
    "Job",
    "LogChunk",
    "Outcome",
    "Prediction",
    "Priority",
    "ProgressPoint",
    "Run",
    "RunMarket",
    "RunState",
    "Runner",
    "Stall",
    "TimelineEntry",
]
