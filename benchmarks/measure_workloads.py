"""Measure the peak memory and speed of workloads on this machine's GPU.

    python benchmarks/measure_workloads.py CASES.json RESULTS.json

A case is a body for `POST /api/v1/estimates/`, with the model's whole shape. Weights are random, so
nothing is downloaded. It needs transformers, peft and bitsandbytes, and nothing of the server's.
"""

import argparse
import gc
import json
import statistics
import time
from pathlib import Path

import bitsandbytes as bnb
import peft
import torch
import transformers
from torch import nn

FAMILIES = {"Qwen2": "qwen2", "Qwen3": "qwen3", "Gemma": "gemma2", "GPT": "gpt2", "BERT": "bert"}
ADAPTED = {name: [f"{name}_proj"] for name in "qkvo"} | {
    "mlp": ["gate_proj", "up_proj", "down_proj"]
}


def build(case: dict) -> nn.Module:
    shape, settings = case["model"], case["settings"]
    family = next((v for k, v in FAMILIES.items() if shape["name"].startswith(k)), "llama")
    config = transformers.AutoConfig.for_model(
        family,
        num_hidden_layers=shape["layers"],
        hidden_size=shape["hidden"],
        num_attention_heads=shape["heads"],
        num_key_value_heads=shape["kv_heads"],
        head_dim=shape["head_dim"],
        intermediate_size=shape["ffn"],
        vocab_size=shape["vocab"],
        tie_word_embeddings=shape["tied"],
        max_position_embeddings=case["seq_len"],
        use_cache=case["task"] == "inference",
    )
    kind = "AutoModelForMaskedLM" if family == "bert" else "AutoModelForCausalLM"
    master_weights = case["precision"] in ("fp32", "amp")
    with torch.device("cuda"):
        model = getattr(transformers, kind).from_config(
            config,
            dtype=torch.float32 if master_weights else torch.bfloat16,
            attn_implementation="sdpa" if settings.get("flash_attention", True) else "eager",
        )
    if case["precision"] == "int4":
        quantize(model, settings.get("double_quant", True))
    return model


def quantize(model: nn.Module, twice: bool) -> None:
    options = {"compress_statistics": twice, "quant_type": "nf4"}
    for name in [name for name, _ in model.named_modules() if name.endswith("_proj")]:
        old = model.get_submodule(name)
        sizes = (old.in_features, old.out_features, old.bias is not None)
        new = bnb.nn.Linear4bit(*sizes, torch.bfloat16, device="meta", **options)
        new.weight = bnb.nn.Params4bit(old.weight.data, False, module=new, **options).to("cuda")
        new.bias = old.bias
        model.set_submodule(name, new)
    model.is_loaded_in_4bit = True


def prepare_training(case: dict, model: nn.Module, tokens: torch.Tensor):
    settings, layers = case["settings"], getattr(model.base_model, "layers", [])
    if settings.get("kbit_fp32_upcast"):
        model = peft.prepare_model_for_kbit_training(model, use_gradient_checkpointing=False)
    if case["activation_checkpointing"] == "full":
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if case["task"] != "full":
        adapters = peft.LoraConfig(
            r=case["lora_rank"],
            target_modules=[name for key in settings["lora_targets"] for name in ADAPTED[key]],
            lora_dropout=settings.get("lora_dropout", 0),
        )
        model = peft.get_peft_model(model, adapters)
    if settings.get("compile"):
        for layer in layers:
            layer.compile()
    trained = [weight for weight in model.train().parameters() if weight.requires_grad]
    if case["optimizer"] == "adamw8bit":
        optimizer = bnb.optim.AdamW8bit(trained, 1e-5)
    elif case["optimizer"] == "sgd":
        optimizer = torch.optim.SGD(trained, 1e-5, momentum=0.9)
    else:
        optimizer = torch.optim.AdamW(trained, 1e-5, fused=settings["optimizer_fused"] or None)

    def step() -> int:
        for _ in range(settings.get("grad_accum", 1)):
            with torch.autocast("cuda", torch.bfloat16, enabled=case["precision"] != "fp32"):
                loss = model(input_ids=tokens, labels=tokens).loss
            loss.backward()
        nn.utils.clip_grad_norm_(trained, 1.0)
        optimizer.step()
        optimizer.zero_grad()
        return tokens.numel() * settings.get("grad_accum", 1)

    return step


def prepare_generation(case: dict, model: nn.Module, tokens: torch.Tensor):
    prompt = tokens[:, : case["settings"]["input_tokens"]]
    model.eval()

    def step(new: int = case["settings"]["output_tokens"]) -> int:
        mask = torch.ones_like(prompt)
        model.generate(prompt, attention_mask=mask, min_new_tokens=new, max_new_tokens=new)
        return len(prompt) * new

    step(2)
    return step


def measure(case: dict) -> dict:
    generating = case["task"] == "inference"
    # cuDNN's attention plans afresh for each new length, which tripled the time of a token.
    torch.backends.cuda.enable_cudnn_sdp(not generating)
    model = build(case)
    tokens = torch.randint(case["model"]["vocab"], (case["micro_batch"], case["seq_len"])).cuda()
    step = (prepare_generation if generating else prepare_training)(case, model, tokens)
    release()
    speeds = []
    for _ in range(1 if generating else 4):
        torch.cuda.synchronize()
        started = time.perf_counter()
        count = step()
        torch.cuda.synchronize()
        speeds.append(count / (time.perf_counter() - started))
    return {
        "peak_allocated_gib": round(torch.cuda.max_memory_allocated() / 2**30, 2),
        "peak_reserved_gib": round(torch.cuda.max_memory_reserved() / 2**30, 2),
        "tokens_per_s_per_gpu": round(statistics.median(speeds[-3:]), 1),
    }


def release() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("cases", type=Path)
    parser.add_argument("results", type=Path)
    arguments = parser.parse_args()
    transformers.logging.set_verbosity_error()
    print(torch.cuda.get_device_name(), *(m.__version__ for m in (torch, transformers, peft, bnb)))
    results = []
    for case in json.loads(arguments.cases.read_text()):
        try:
            measured = measure(case)
        except Exception as error:  # one that does not fit must not cost the others
            print(case["id"], "failed:", repr(error)[:200], flush=True)
        else:
            print(case["id"], *measured.values(), flush=True)
            results.append(case | {"measured": measured})
            arguments.results.write_text("[\n" + ",\n".join(map(json.dumps, results)) + "\n]\n")
        torch.compiler.reset()
        release()


if __name__ == "__main__":
    main()
