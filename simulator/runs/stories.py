"""The runs that the company's researchers submit, and when.

They are timed so that the demo opens with a run in every state. Those that repeat bring back the
states that pass quickly.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field
from decimal import Decimal
from typing import Any

from core.periods import DAY, HOUR
from simulator.runs.scripts import Mishap, Script

MINUTE = 60
TEAMS = {"ml": "Research", "priya": "Speech", "jonas": "Vision", "mei": "Product"}
"""By researcher."""
SERVING_POOL = "Chat serving"
MOST_REPLICAS = 6

_AGAIN_SOON = 20 * MINUTE
_SHARED_HOST = {"market": "existing", "gpu_model": "A100"}


@dataclass(frozen=True)
class Story:
    name: str
    owner: str
    purpose: str
    command: str
    fields: Mapping[str, Any]
    script: Script
    at: int
    """When it is first submitted, in seconds from the demo's opening."""
    every: int | None = None
    cancelled_after: int | None = None
    secrets: Mapping[str, str] = field(default_factory=dict)
    pool: str = ""


def _spot(instance_type: str, gpus: int = 1) -> dict[str, Any]:
    """Left to the policy, they would go on demand whenever the fleet is nearly full."""
    asked = {"gpus": gpus, "instance_types": [instance_type]}
    return asked | {"market": "spot", "on_demand_fallback": True}


def _replica(number: int, at: int) -> Story:
    fields = {"kind": "inference", "priority": "high", "max_hours": Decimal(7 * 24)}
    return Story(
        f"chat-replica-{number}",
        "mei",
        "inference",
        "python serve.py --experts chat,code,maths,summary",
        fields,
        Script(setup_s=10, save_s=2, memory=0.8, serves=True),
        at=at,
        pool=SERVING_POOL,
    )


STORIES = [
    # It succeeds on spot, through one interruption with a notice and one without.
    Story(
        "whisper-finetune",
        "priya",
        "fine-tuning",
        "python train.py --config configs/whisper-large.yaml",
        _spot("g5.12xlarge", 4) | {"max_cost": Decimal(40)},
        Script(
            12_000,
            1.9,
            log_every=50,
            save_every=500,
            boot_s=110,
            setup_s=70,
            save_s=25,
            first_loss=2.1,
            last_loss=0.24,
            mishaps=(Mishap("reclaimed", 131 * MINUTE), Mishap("reclaimed_unwarned", 107 * MINUTE)),
        ),
        at=-15 * HOUR,
        secrets={"HF_TOKEN": "not-a-real-token"},
    ),
    # It stops at its dollar cap.
    Story(
        "dpo-sweep",
        "ml",
        "experiments",
        "python dpo.py --beta 0.05",
        _SHARED_HOST | {"gpus": 4, "max_cost": Decimal(15), "priority": "low"},
        Script(9000, 2.2, 50, 500, setup_s=40, save_s=8, first_loss=0.69, last_loss=0.38),
        at=-15 * HOUR,
    ),
    # It runs on two nodes.
    Story(
        "llm-1b-pretrain",
        "ml",
        "pretraining",
        "python pretrain.py --config configs/1b.yaml",
        _spot("g6e.12xlarge", 4)
        | {"nodes": 2, "max_cost": Decimal(400), "max_hours": Decimal(48), "priority": "high"},
        Script(
            60_000,
            1.4,
            log_every=5,
            save_every=500,
            boot_s=110,
            setup_s=70,
            save_s=25,
            first_loss=10.4,
            last_loss=2.3,
            memory=0.91,
            mishaps=(Mishap("reclaimed", 170 * MINUTE),),
        ),
        at=-5 * HOUR,
        every=DAY,
    ),
    # It hangs, with its GPUs at 100%.
    Story(
        "segmenter-ddp",
        "jonas",
        "training",
        "python train.py --model segformer-b5",
        _SHARED_HOST | {"gpus": 2},
        Script(30_000, 0.8, 50, 1000, setup_s=40, first_loss=3.1, last_loss=0.4, hangs_at=6212),
        at=-2 * HOUR,
        every=DAY,
    ),
    # It just runs.
    Story(
        "tts-vocoder",
        "priya",
        "training",
        "python train.py --config configs/vocoder.yaml",
        _SHARED_HOST | {"max_cost": Decimal(20)},
        Script(80_000, 0.4, 10, 2000, setup_s=40, first_loss=1.6, last_loss=0.31, memory=0.52),
        at=-2 * HOUR,
        every=9 * HOUR,
    ),
    # It runs out of memory.
    Story(
        "vit-huge-probe",
        "jonas",
        "experiments",
        "python train.py --model vit-h-14 --batch-size 512",
        _SHARED_HOST | {"gpus": 2},
        Script(20_000, 1.1, 10, 500, setup_s=40, first_loss=6.9, out_of_memory_at=337),
        at=-40 * MINUTE,
        every=12 * HOUR,
    ),
    # It waits for the whole of the shared host.
    Story(
        "moe-ablation",
        "ml",
        "experiments",
        "python pretrain.py --config configs/moe.yaml",
        _SHARED_HOST | {"gpus": 8, "priority": "background"},
        Script(3000, 1.2, 5, 500, setup_s=40, first_loss=10.4, last_loss=3.1),
        at=-14 * MINUTE,
    ),
    # It is preempted, and its next machine is slow to start.
    Story(
        "reranker-distil",
        "ml",
        "fine-tuning",
        "python distil.py --teacher reranker-large",
        _spot("g5.xlarge") | {"max_cost": Decimal(2)},
        Script(2400, 0.3, 10, 500, 240, 40, 25, mishaps=(Mishap("reclaimed", 9 * MINUTE),)),
        at=-14 * MINUTE,
        every=_AGAIN_SOON,
    ),
    # It loses its GPU, and recovers on another machine.
    Story(
        "depth-finetune",
        "jonas",
        "fine-tuning",
        "python finetune.py --dataset warehouse-v3",
        {"market": "on_demand", "instance_types": ["g6.xlarge"]},
        Script(2400, 0.3, 10, 500, 240, 40, mishaps=(Mishap("gpu_lost", 9 * MINUTE),)),
        at=-14 * MINUTE,
        every=_AGAIN_SOON,
    ),
    # It is cancelled, and its last checkpoint is slow to write.
    Story(
        "asr-lr-search",
        "priya",
        "experiments",
        "python train.py --config configs/conformer.yaml --lr 3e-3",
        _SHARED_HOST,
        Script(10_000, 0.5, 10, 500, setup_s=120, save_s=180, first_loss=5.5, last_loss=3.9),
        at=-14 * MINUTE,
        every=_AGAIN_SOON,
        cancelled_after=13 * MINUTE + 50,
    ),
    # It is being set up.
    Story(
        "grasp-policy",
        "jonas",
        "training",
        "python train_policy.py --task bin-picking",
        _SHARED_HOST,
        Script(30_000, 0.35, 10, 1000, setup_s=180, first_loss=1.2, last_loss=0.08, memory=0.4),
        at=-10,
        every=3 * HOUR,
    ),
    # Its machine is being launched.
    Story(
        "embedder-v2",
        "ml",
        "training",
        "python train.py --config configs/embedder.yaml",
        _spot("g6e.xlarge") | {"max_cost": Decimal(10)},
        Script(24_000, 0.45, 10, 1000, 180, 70, first_loss=5.8, last_loss=0.9),
        at=-10,
        every=3 * HOUR,
    ),
    # It waits for the evening.
    Story(
        "nightly-benchmarks",
        "priya",
        "evaluation",
        "python evaluate.py --suite full",
        {"kind": "evaluation", "priority": "low", "off_peak": True, "total_samples": 120_000},
        Script(6000, 0.6, 20, 1000, setup_s=40, first_loss=0.3, last_loss=0.3),
        at=-10,
        every=DAY,
    ),
    # They serve. The later ones are spare until their pool grows.
    *(_replica(n, -14 * MINUTE if n <= 3 else -10) for n in range(1, MOST_REPLICAS + 1)),
]
