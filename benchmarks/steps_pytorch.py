"""The training steps in PyTorch, in eager mode."""

from collections.abc import Callable
from typing import Any

import steps_work
import timing
import torch
from torch import nn
from torch.nn import functional

Batch = dict[str, torch.Tensor]


def dense(weights: dict[str, Any]) -> nn.Linear:
    layer = nn.Linear(*weights["kernel"].shape)
    values = {"weight": weights["kernel"].T, "bias": weights["bias"]}
    layer.load_state_dict({name: torch.tensor(value) for name, value in values.items()})
    return layer


def lstm(layers: dict[str, Any], is_cell: bool) -> nn.Module:
    sizes = len(layers["layer_0"]["kernel"]), len(layers["layer_0"]["recurrent_kernel"])
    both = "layer_0_reverse" in layers
    stack = {"num_layers": len(layers) // (1 + both), "bidirectional": both, "batch_first": True}
    module = nn.LSTMCell(*sizes) if is_cell else nn.LSTM(*sizes, **stack)
    values = (
        torch.tensor(value)
        for _, w in sorted(layers.items())
        for value in (w["kernel"].T, w["recurrent_kernel"].T, w["bias"], 0 * w["bias"])
    )
    module.load_state_dict(dict(zip(module.state_dict(), values, strict=True)))
    for name, parameter in module.named_parameters():  # the others have only one bias to train
        parameter.requires_grad_(not name.startswith("bias_hh"))
    return module


def mean_loss(logits: torch.Tensor, labels: torch.Tensor) -> torch.Tensor:
    rows = logits.flatten(0, 1), labels.flatten()
    return functional.cross_entropy(*rows, ignore_index=steps_work.PADDING)


def words(model: nn.ModuleDict, batch: Batch) -> torch.Tensor:
    y = model["lstm"](model["embedding"](batch["words"]))[0]
    return mean_loss(model["output"](y), batch["labels"])


def tagger(model: nn.ModuleDict, batch: Batch) -> torch.Tensor:
    x, lengths = model["embedding"](batch["words"]), batch["lengths"].cpu()
    packed = nn.utils.rnn.pack_padded_sequence(x, lengths, batch_first=True, enforce_sorted=False)
    y = nn.utils.rnn.pad_packed_sequence(model["lstm"](packed)[0], batch_first=True)[0]
    return mean_loss(model["output"](y), batch["labels"])


def ppo(model: nn.ModuleDict, batch: Batch) -> torch.Tensor:
    x = torch.tanh(model["encoder"](batch["observations"]))
    h = c = torch.zeros_like(x[:, 0])
    outputs = []
    # nn.LSTM cannot reset a row, so this is a loop over its cell.
    for now, keep in zip(x.unbind(1), (~batch["resets"][..., None]).float().unbind(1), strict=True):
        h, c = model["lstm"](now, (h * keep, c * keep))
        outputs.append(h)
    y = torch.stack(outputs, 1)
    log_p = functional.log_softmax(model["output"](y), -1)
    taken = log_p.gather(-1, batch["actions"][..., None])[..., 0]
    ratio, advantages = torch.exp(taken - batch["old_log_p"]), batch["advantages"]
    clipped = ratio.clamp(1 - steps_work.PPO_CLIP, 1 + steps_work.PPO_CLIP)
    gain = torch.minimum(ratio * advantages, clipped * advantages)
    error = (model["critic"](y)[..., 0] - batch["returns"]) ** 2
    entropy = -(log_p.exp() * log_p).sum(-1)
    return (steps_work.VALUE_WEIGHT * error - gain - steps_work.ENTROPY_WEIGHT * entropy).mean()


def trainer(work: steps_work.Work) -> Callable[[], float]:
    """Each call takes a step, and returns the loss from before it."""
    torch.set_num_threads(timing.cores())
    device = "cuda" if timing.on_gpu() else "cpu"
    loss_of = {"words": words, "tagger": tagger, "ppo": ppo}[work.model]
    model = nn.ModuleDict()
    for name, weights in work.weights.items():
        if name == "embedding":
            model[name] = nn.Embedding.from_pretrained(torch.tensor(weights), freeze=False)
        else:
            model[name] = lstm(weights, work.model == "ppo") if name == "lstm" else dense(weights)
    parameters = [p for p in model.to(device).parameters() if p.requires_grad]
    kind = {"sgd": torch.optim.SGD, "adam": torch.optim.Adam}[work.optimizer]
    optimizer = kind(parameters, work.learning_rate, fused=True)
    batch = {name: torch.tensor(value, device=device) for name, value in work.batch.items()}
    batch = {name: a.long() if a.dtype == torch.int32 else a for name, a in batch.items()}

    def run() -> float:
        optimizer.zero_grad()
        loss = loss_of(model, batch)
        loss.backward()
        nn.utils.clip_grad_norm_(parameters, steps_work.LARGEST_NORM)
        optimizer.step()
        return loss.item()

    return run
