"""Fine-tunes DistilGPT2 on a text, and writes a folder that `from_pretrained` loads.

    pip install '.[transformers]'
    python examples/distilgpt2.py
    actorcomm run -n 2 examples/distilgpt2.py --text book.txt

The model is by Hugging Face (Apache 2.0 licence). The first run downloads its 350 MB.
"""

import argparse
import math
import sys
from pathlib import Path

import corpus
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

import actorcomm as ac
from actorcomm.torch import Trainer

MAX_TOKENS = 64
IGNORED = -100  # as a label


def load(name):
    try:
        return AutoTokenizer.from_pretrained(name), AutoModelForCausalLM.from_pretrained(name)
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {error}\nGive --model a folder, or a name on the hub.")


def pad(samples):
    """A batch as wide as its longest sample. The padding is neither seen nor predicted."""
    labels = torch.nn.utils.rnn.pad_sequence([*map(torch.tensor, samples)], True, IGNORED)
    return {"input_ids": labels.clamp(min=0), "attention_mask": labels != IGNORED, "labels": labels}


def count_predictions(batch):
    """What the model's loss is the mean over. Nothing predicts a sample's first token."""
    return int(batch["attention_mask"][:, 1:].sum())


def main():
    parser = argparse.ArgumentParser(description="Fine-tune a language model on a text.")
    parser.add_argument("--model", default="distilbert/distilgpt2", help="a name, or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--output", type=Path, default="build/distilgpt2")
    options = parser.parse_args()
    parts, (tokenizer, model) = corpus.read_paragraphs(options.text), load(options.model)

    def encode(paragraphs):
        ended = [" ".join(each.split()) + tokenizer.eos_token for each in paragraphs]
        return tokenizer(ended, truncation=True, max_length=MAX_TOKENS)["input_ids"]

    def measure(batch):
        count = count_predictions(batch)
        return model(**batch).loss * count, count

    train, test = map(encode, parts)
    with ac.connect() as comm:
        model.to(comm.device).train()
        optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
        trainer = Trainer(comm, model, optimizer, global_batch=8, micro_batch=4, clip_norm=1.0)

        def report(when):
            loss, count = trainer.evaluate(test, measure, collate_fn=pad)
            if comm.rank == comm.leader:
                print(f"test perplexity {when}: {math.exp(loss / count):.2f}")

        report("before")
        for step in trainer.steps(train, max_steps=options.steps, collate_fn=pad):
            for batch in step:
                # Each token counts alike, however long the others in its micro-batch are.
                step.backward(model(**batch).loss, weight=count_predictions(batch))
            if comm.rank == step.contributors[0]:
                print(f"step {step.index}  loss {step.loss:.3f}  ranks {len(step.contributors)}")
        report("after")

        weights = trainer.export(options.output)
        if comm.rank == comm.leader:
            model.config.save_pretrained(options.output)
            tokenizer.save_pretrained(options.output)
            print(f"wrote {weights}")


if __name__ == "__main__":
    main()
