"""What the example `bert-and-t5` computes, in transformers."""

from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForSeq2SeqLM, AutoModelForSequenceClassification

Line = dict[str, str]


def load(folder: Path | str, **settings: Any) -> Any:
    """The model without dropout. Every one of its weights must be in the files."""
    is_bert = AutoConfig.from_pretrained(folder).model_type == "bert"
    kind = AutoModelForSequenceClassification if is_bert else AutoModelForSeq2SeqLM
    model, report = kind.from_pretrained(folder, output_loading_info=True, **settings)
    assert not report["missing_keys"], report
    return model.float().eval()


def mean_loss(model: Any, tokenizer: Any, lines: list[Line], bf16: bool = False) -> torch.Tensor:
    inputs = tokenizer([line["text"] for line in lines], padding=True, return_tensors="pt")
    targets = [line["target"] for line in lines]
    if model.config.model_type == "bert":
        labels = torch.tensor([model.config.label2id[target] for target in targets])
    else:
        encoded = tokenizer(targets, padding=True, return_tensors="pt")
        labels = encoded.input_ids.masked_fill(encoded.attention_mask == 0, -100)
    with torch.autocast("cpu", torch.bfloat16, enabled=bf16):
        return model(inputs.input_ids, inputs.attention_mask, labels=labels).loss


def train(
    model: Any, tokenizer: Any, batches: list[list[Line]], lr: float, bf16: bool = False
) -> list[float]:
    """Each step's loss."""
    optimizer, losses = torch.optim.AdamW(model.parameters(), lr, weight_decay=0), []
    for batch in batches:
        loss = mean_loss(model, tokenizer, batch, bf16)
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        losses.append(loss.item())
    return losses
