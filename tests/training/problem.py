"""A small regression problem, and its solution by torch in one process."""

import numpy as np

N_SAMPLES = 50
_rng = np.random.default_rng(1)
INPUTS, TARGETS = _rng.normal(size=(N_SAMPLES, 5)), _rng.normal(size=(N_SAMPLES, 3))
TOKENS = _rng.integers(0, 4, N_SAMPLES).astype(float)  # how much each sample counts, if weighted
RULES = {"SGD": {"lr": 0.05, "momentum": 0.9}, "AdamW": {"lr": 0.02}}


def make_params(seed=0):
    rng = np.random.default_rng(seed)
    return {"w": rng.normal(size=(5, 3)), "b": rng.normal(size=3)}


def gradients_and_loss(params, indices, weights=None):
    weights = np.ones(len(indices)) if weights is None else weights
    error = INPUTS[indices] @ params["w"] + params["b"] - TARGETS[indices]
    with np.errstate(invalid="ignore"):
        share = weights[:, None] / weights.sum()
    d_error = 2 * error * share
    return {"w": INPUTS[indices].T @ d_error, "b": d_error.sum(axis=0)}, (error**2 * share).sum()


def train_with_torch(rule, batches, weighted=False, clip_norm=None):
    """The weights after these batches, and each step's loss and gradient norm."""
    import torch

    params = {name: torch.tensor(w, requires_grad=True) for name, w in make_params().items()}
    optimizer = getattr(torch.optim, rule)(params.values(), **RULES[rule])
    history = []
    for batch in batches:
        weights = torch.tensor(TOKENS[batch] if weighted else np.ones(len(batch)))
        outputs = torch.tensor(INPUTS[batch]) @ params["w"] + params["b"]
        losses = (outputs - torch.tensor(TARGETS[batch])).square().sum(dim=1)
        loss = (losses * weights).sum() / weights.sum()
        optimizer.zero_grad()
        loss.backward()
        norm = torch.nn.utils.clip_grad_norm_(params.values(), clip_norm or np.inf)
        optimizer.step()
        history.append((loss.item(), norm.item()))
    return {name: weights.detach().numpy() for name, weights in params.items()}, history


def unshuffled(global_batch, epochs):
    starts = range(0, N_SAMPLES, global_batch)
    return [list(range(start, min(start + global_batch, N_SAMPLES))) for start in starts] * epochs
