"""Trains GPT-2 (124M) with Adam, sharded by ZeRO. At stage 3 no rank ever holds all of it.

    pip install '.[transformers]'
    actorcomm run -n 4 examples/zero.py --stage 3 --cap 2500

The model is by OpenAI (modified MIT licence). The first run downloads its 550 MB.
"""

import argparse
import resource
import sys
from pathlib import Path

import corpus
import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer
from transformers.utils import cached_file

import actorcomm as ac
from actorcomm.torch import Trainer

BATCH, TOKENS = 4, 32


def load(name):
    """The tokenizer, a model that has no values yet, and the file that has them."""
    try:
        tokenizer, config = AutoTokenizer.from_pretrained(name), AutoConfig.from_pretrained(name)
        weights = cached_file(name, "model.safetensors")
    except (OSError, ValueError) as error:
        sys.exit(f"cannot load {name}: {error}\nGive --model a folder, or a name on the hub.")
    with torch.device("meta"):
        return tokenizer, AutoModelForCausalLM.from_config(config), weights


def train(options):
    tokenizer, model, weights = load(options.model)
    paragraphs, _ = corpus.read_paragraphs(options.text)
    tokens = tokenizer("\n\n".join(paragraphs), return_tensors="pt", verbose=False)["input_ids"]
    samples = tokens[0].unfold(0, TOKENS, TOKENS)

    with ac.connect() as comm:
        trainer = Trainer(
            comm,
            model,
            torch.optim.Adam(model.parameters(), lr=1e-4),
            global_batch=BATCH,
            micro_batch=1,  # So dropout does not depend on who computes a sample.
            zero_stage=options.stage,
            offload=options.offload,
            init=weights,
        )
        for step in trainer.steps(samples, max_steps=options.steps):
            for batch in step:
                step.backward(model(batch, labels=batch, use_cache=False).loss)
            if comm.rank == step.contributors[0]:
                print(f"step {step.index}  loss {step.loss:.3f}  ranks {len(step.contributors)}")
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss >> 10
        print(f"rank {comm.rank}: the resident set peaked at {peak} MiB")


def main():
    parser = argparse.ArgumentParser(description="Train GPT-2 with its state sharded by ZeRO.")
    parser.add_argument("--stage", type=int, choices=range(4), default=3)
    parser.add_argument("--cap", type=int, help="MiB of private writable memory for each rank")
    parser.add_argument("--offload", help='a folder for the shards, or on a GPU "cpu"')
    parser.add_argument("--model", default="openai-community/gpt2", help="a name, or a folder")
    parser.add_argument("--text", type=Path, help="default: Python's language reference")
    parser.add_argument("--steps", type=int, default=10)
    options = parser.parse_args()
    if options.cap is not None:  # Linux then refuses any allocation beyond it.
        resource.setrlimit(resource.RLIMIT_DATA, (options.cap << 20, options.cap << 20))
    train(options)


if __name__ == "__main__":
    main()
