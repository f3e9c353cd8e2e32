"""One expert: a sequence-to-sequence model that answers a question from a passage."""

from __future__ import annotations

import re
from dataclasses import dataclass

import torch
from transformers import AutoModelForSeq2SeqLM, AutoTokenizer

MAX_PROMPT_TOKENS, MAX_ANSWER_TOKENS = 512, 24


@dataclass(frozen=True)
class Question:
    question: str
    context: str

    @property
    def prompt(self) -> str:
        return f"question: {self.question} context: {self.context}"


@dataclass(frozen=True)
class Answer:
    answer: str
    quality: float
    expert: str


class Reader:
    def __init__(self, name: str, device: str) -> None:
        """`name` is a model on the Hugging Face hub, or a folder."""
        self.name = name
        self.tokenizer = AutoTokenizer.from_pretrained(name)
        self.model = AutoModelForSeq2SeqLM.from_pretrained(name).to(device).eval()

    @torch.inference_mode()
    def answer(self, questions: list[Question], *, beams: int, check: bool) -> list[Answer]:
        """Quality is the model's confidence. `check` also marks down words not in the passage."""
        prompts = self.tokenizer(
            [each.prompt for each in questions],
            padding=True,
            truncation=True,
            max_length=MAX_PROMPT_TOKENS,
            return_tensors="pt",
        )
        output = self.model.generate(
            **prompts.to(self.model.device),
            num_beams=beams,
            do_sample=False,
            max_new_tokens=MAX_ANSWER_TOKENS,
            output_scores=True,
            return_dict_in_generate=True,
        )
        texts = self.tokenizer.batch_decode(output.sequences, skip_special_tokens=True)
        return [
            Answer(text, confidence * (_support(text, asked.context) if check else 1), self.name)
            for asked, text, confidence in zip(
                questions, texts, self._confidences(output), strict=True
            )
        ]

    def _confidences(self, output) -> list[float]:
        """The geometric mean of each answer's token probabilities, up to its end mark."""
        beams = getattr(output, "beam_indices", None)
        log_probabilities = self.model.compute_transition_scores(
            output.sequences, output.scores, beams, normalize_logits=beams is None
        ).float()
        ends = output.sequences[:, -log_probabilities.shape[1] :] == self.tokenizer.eos_token_id
        counted = ends.cumsum(1) - ends.long() == 0
        means = log_probabilities.where(counted, 0).sum(1) / counted.sum(1)
        return means.exp().nan_to_num(0).tolist()


def words(text: str) -> list[str]:
    return re.findall(r"\w+", text.lower())


def _support(answer: str, context: str) -> float:
    """The share of the answer's words that the passage has."""
    said, known = words(answer), set(words(context))
    return sum(word in known for word in said) / len(said) if said else 0.0
