"""Compare the peak memory that `gpuledger_torch.trace` predicts with the peak of real steps.

    python benchmarks/trace_error.py [--device cuda] [NAME ...]

On the CPU the real peak comes from the profiler's memory events. On CUDA it is the allocator's, the
models are larger, those of torchvision and transformers join in where they are installed, and each
profile is also printed with what was measured, as a line of JSON. Exits 1 if a model fails.
"""

import argparse
import functools
import gc
import importlib.util
import json
import statistics
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from pathlib import Path

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

sys.path.insert(0, str(Path(__file__).resolve().parents[1] / "agent"))

from gpuledger_torch import Profile, trace

WITH_SCRATCH_SPACE = {
    f"aten::{name}" for name in ("convolution", "convolution_backward", "mm", "addmm", "bmm")
}
WARM_UP_STEPS, TIMED_STEPS = 2, 5
SECONDS = 45  # no model is begun after this, unless models are named


class Transformer(nn.Module):
    def __init__(self, width, layers, vocabulary, dropout=0.1, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.embedding = nn.Embedding(vocabulary, width)
        nn.init.trunc_normal_(self.embedding.weight, std=0.02)
        layer = nn.TransformerEncoderLayer(
            width, max(width // 64, 2), 4 * width, dropout, "gelu", batch_first=True
        )
        self.encoder = nn.TransformerEncoder(layer, layers)
        self.head = nn.Linear(width, vocabulary, bias=False)
        self.head.weight = self.embedding.weight

    def forward(self, tokens):
        hidden = self.embedding(tokens)
        if not self.checkpointed:
            return self.head(self.encoder(hidden))
        for layer in self.encoder.layers:
            hidden = checkpoint(layer, hidden, use_reentrant=False)
        return self.head(hidden)


class ConvNet(nn.Module):
    def __init__(self, width, layers, checkpointed=False):
        super().__init__()
        self.checkpointed = checkpointed
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv2d(inputs, width, 3, padding=1), nn.BatchNorm2d(width), nn.ReLU())
            for inputs in [3] + [width] * (layers - 1)
        )
        self.head = nn.Linear(width, 10)

    def forward(self, images):
        for block in self.blocks:
            images = (
                checkpoint(block, images, use_reentrant=False)
                if self.checkpointed
                else block(images)
            )
        return self.head(images.mean((2, 3)))


def classify(model, batch):
    return functional.cross_entropy(model(batch[0]).flatten(0, -2), batch[1].flatten())


def own_loss(model, batch):
    return model(input_ids=batch[0], labels=batch[1]).loss


def texts(samples, length):
    return lambda: (torch.randint(100, (samples, length)), torch.randint(100, (samples, length)))


def pictures(samples, side):
    return lambda: (torch.randn(samples, 3, side, side), torch.randint(10, (samples,)))


@dataclass(frozen=True)
class Case:
    make_model: Callable
    make_batch: Callable
    compute_loss: Callable = classify
    precision: str = "amp"
    tokens_per_sample: int | None = None

    def trace(self, device: str) -> Profile:
        return trace(
            self.make_model,
            self.make_batch,
            self.compute_loss,
            precision=self.precision,
            tokens_per_sample=self.tokens_per_sample,
            device=device,
        )

    def steps(self, device: str) -> Iterator[None]:
        """Real steps, one for each `next`."""
        with torch.device(device):
            model, batch = self.make_model(), self.make_batch()
        if self.precision == "bf16":
            model.bfloat16()
            batch = [part.bfloat16() if part.is_floating_point() else part for part in batch]
        optimizer = torch.optim.AdamW(model.parameters())
        while True:
            optimizer.zero_grad()
            with torch.autocast(device, torch.bfloat16, enabled=self.precision == "amp"):
                loss = self.compute_loss(model, batch)
            loss.backward()
            optimizer.step()
            yield


def own_cases(device: str) -> Iterator[tuple[str, Case]]:
    if device == "cuda":
        text = Case(functools.partial(Transformer, 1024, 6, 32000), texts(16, 1024))
        text = replace(text, tokens_per_sample=1024)
        vision = Case(functools.partial(ConvNet, 128, 8), pictures(64, 96))
    else:
        text = Case(functools.partial(Transformer, 64, 4, 1000), texts(8, 128))
        vision = Case(functools.partial(ConvNet, 16, 6), pictures(16, 48))
    for name, case in {"transformer": text, "convnet": vision}.items():
        for precision in ("amp", "fp32", "bf16"):
            yield f"{name}-{precision}", replace(case, precision=precision)
        make_model = functools.partial(case.make_model, checkpointed=True)
        yield f"{name}-checkpointed", replace(case, make_model=make_model)


def from_torchvision(name: str) -> nn.Module:
    import torchvision

    return torchvision.models.get_model(name)


def from_transformers(kind: str, family: str, **shape) -> nn.Module:
    import transformers

    config = transformers.AutoConfig.for_model(family, **shape)
    return getattr(transformers, f"AutoModelFor{kind}").from_config(config)


def library_cases() -> Iterator[tuple[str, Case]]:
    if importlib.util.find_spec("torchvision"):
        for name in ("resnet50", "convnext_tiny", "mobilenet_v3_large", "vit_b_16"):
            yield name, Case(functools.partial(from_torchvision, name), pictures(128, 224))
    if importlib.util.find_spec("transformers"):
        shape = {"hidden_size": 2048, "intermediate_size": 5632, "num_hidden_layers": 6}
        shape |= {"num_attention_heads": 32, "num_key_value_heads": 8}
        llama = functools.partial(from_transformers, "CausalLM", "llama", **shape)
        yield "llama", Case(llama, texts(4, 2048), own_loss, tokens_per_sample=2048)
        bert = functools.partial(from_transformers, "MaskedLM", "bert")
        yield "bert", Case(bert, texts(32, 512), own_loss, tokens_per_sample=512)


def cpu_peaks(case: Case) -> tuple[int, int]:
    """The most bytes allocated up to the second step's end: at all, and without scratch space.

    That of convolutions and matrix products is no tensor of the model's, and varies by processor.
    """
    steps = case.steps("cpu")
    gc.collect()  # so that nothing older is freed on the record
    activities = [torch.profiler.ProfilerActivity.CPU]
    with torch.profiler.profile(activities=activities, profile_memory=True) as profiler:
        next(steps)
        next(steps)
        steps.close()
    held = peak = peak_outside = kernel_ends = 0
    for event in sorted(profiler.profiler.kineto_results.events(), key=lambda e: e.start_ns()):
        if event.name() in WITH_SCRATCH_SPACE:
            kernel_ends = max(kernel_ends, event.start_ns() + event.duration_ns())
        elif event.name() == "[memory]":
            before, held = held, held + event.nbytes()
            peak = max(peak, held)
            if event.start_ns() > kernel_ends:
                peak_outside = max(peak_outside, before, held)
    return peak, peak_outside


def measure_cuda(case: Case) -> dict:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    steps, seconds = case.steps("cuda"), []
    for _ in range(WARM_UP_STEPS + TIMED_STEPS):
        start = time.perf_counter()
        next(steps)
        torch.cuda.synchronize()
        seconds.append(time.perf_counter() - start)
    return {
        "peak_allocated_bytes": torch.cuda.max_memory_allocated(),
        "peak_reserved_bytes": torch.cuda.max_memory_reserved(),
        "step_seconds": statistics.median(seconds[WARM_UP_STEPS:]),
        "gpu": torch.cuda.get_device_name(),
    }


def compare(name: str, case: Case, device: str) -> float:
    was_open = torch.cuda.is_initialized()
    profile = case.trace(device)
    if torch.cuda.is_initialized() and not was_open:
        raise RuntimeError("Tracing opened the GPU")
    note = ""
    if device == "cuda":
        measured = measure_cuda(case)
        real = measured["peak_allocated_bytes"]
        print(json.dumps({"case": name, "profile": json.loads(str(profile)), **measured}))
    else:
        real, outside = cpu_peaks(case)
        if outside < real:
            note = f" ({profile.peak_bytes / outside - 1:+.1%} without kernels' scratch space)"
    error = profile.peak_bytes / real - 1
    sizes = f"traced {profile.peak_bytes / 2**20:9.1f} MiB, real {real / 2**20:9.1f} MiB"
    print(f"{name:25} {sizes} {error:+7.1%}{note}", flush=True)
    return abs(error)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--device", choices=("cpu", "cuda"), default="cpu")
    parser.add_argument("names", nargs="*", help="only these models")
    options = parser.parse_args()
    if options.device == "cuda" and not torch.cuda.is_available():
        parser.error("torch finds no GPU")
    cases = dict(library_cases()) if options.device == "cuda" else {}
    cases |= own_cases(options.device)
    if unknown := set(options.names) - set(cases):
        parser.error(f"no model {', '.join(sorted(unknown))}; there are {', '.join(cases)}")

    errors, failed, start = [], False, time.monotonic()
    for name in options.names or cases:
        if not options.names and time.monotonic() - start > SECONDS:
            print(f"{name:25} left out for time; name it to run it")
            continue
        try:
            errors.append(compare(name, cases[name], options.device))
        except Exception:
            failed = True
            print(f"{name:25} failed\n{traceback.format_exc()}", flush=True)
    if errors:
        print(f"Median error {statistics.median(errors):.1%}, worst {max(errors):.1%}")
    return int(failed)


if __name__ == "__main__":
    sys.exit(main())
