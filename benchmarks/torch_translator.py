"""Our translation model, built on `torch.nn.Transformer`, and a worker that trains it."""

import math
import time
from typing import Any

import numpy as np
import torch
from torch import nn

from benchmarks import workers

PAD, START = 0, 2


class Translator(nn.Module):
    def __init__(self, model: dict[str, Any], subwords: int) -> None:
        super().__init__()
        width, is_pre = model["width"], model["norm_placement"] == "pre"
        self.embedding = nn.Embedding(subwords, width)
        nn.init.normal_(self.embedding.weight, std=width**-0.5)
        self.dropout = nn.Dropout(model["dropout"])
        self.core = nn.Transformer(
            width,
            model["heads"],
            model["depth"],
            model["depth"],
            model["mlp_dim"] or 4 * width,
            model["dropout"],
            model["activation"],
            layer_norm_eps=model["epsilon"],
            batch_first=True,
            norm_first=is_pre,
        )
        if not is_pre:
            self.core.encoder.norm = self.core.decoder.norm = None
        for module in self.core.modules():
            if isinstance(module, nn.MultiheadAttention):
                module.dropout = 0.0  # ours has none there
        rates = torch.exp(torch.arange(0, width, 2) * -math.log(10_000) / width)
        angles = torch.arange(model["max_length"])[:, None] * rates
        table = torch.stack([angles.sin(), angles.cos()], -1).flatten(1)
        self.register_buffer("positions", table, persistent=False)

    def forward(self, source: torch.Tensor, target: torch.Tensor) -> torch.Tensor:
        earlier = nn.functional.pad(target, (1, 0), value=START)[:, :-1]
        z = self.core(
            self._embed(source),
            self._embed(earlier),
            tgt_mask=nn.Transformer.generate_square_subsequent_mask(target.shape[1]),
            tgt_is_causal=True,
            src_key_padding_mask=source == PAD,
            memory_key_padding_mask=source == PAD,
        )
        return z @ self.embedding.weight.T

    def _embed(self, tokens: torch.Tensor) -> torch.Tensor:
        scaled = self.embedding(tokens) * self.embedding.embedding_dim**0.5
        return self.dropout(scaled + self.positions[: tokens.shape[1]])


def state_from(params: dict[str, Any], placement: str) -> dict[str, torch.Tensor]:
    """Our parameters, under PyTorch's names."""
    state = {"embedding.weight": params["embedding"]}

    def put(name: str, layer: dict[str, Any]) -> None:
        state[f"{name}.weight"] = layer["kernel"].T if "kernel" in layer else layer["scale"]
        state[f"{name}.bias"] = layer["bias"]

    for stack in ("encoder", "decoder"):
        for name, block in params[stack].items():
            if name == "norm":
                put(f"core.{stack}.norm", block)
                continue
            home = f"core.{stack}.layers.{name.removeprefix('block')}"
            parts = [part for part in ("attention", "cross_attention", "mlp") if part in block]
            for number, part in enumerate(parts, start=1):
                put(f"{home}.norm{number}", block[f"{part}_{'post_' * (placement == 'post')}norm"])
            for part, theirs in zip(parts[:-1], ("self_attn", "multihead_attn"), strict=False):
                three = [block[part][role] for role in ("query", "key", "value")]
                state[f"{home}.{theirs}.in_proj_weight"] = np.vstack([x["kernel"].T for x in three])
                state[f"{home}.{theirs}.in_proj_bias"] = np.hstack([x["bias"] for x in three])
                put(f"{home}.{theirs}.out_proj", block[part]["out"])
            put(f"{home}.linear1", block["mlp"]["up"])
            put(f"{home}.linear2", block["mlp"]["down"])
    return {name: torch.tensor(np.array(value)) for name, value in state.items()}


class Contender:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, self.model = spec, Translator(spec["model"], spec["subwords"])
        self.forward = torch.compile(self.model, dynamic=True) if spec["compile"] else self.model
        self.optimizer = torch.optim.AdamW(self.model.parameters(), 1e-4, fused=True)
        with np.load(spec["data"]) as data:
            self.batches = [torch.from_numpy(data[name]).long() for name in data.files]

    def warm_up(self) -> None:
        for batch in {batch.shape: batch for batch in self.batches}.values():
            self._step(*batch)

    def speed(self, steps: int) -> float:
        """Sentences per second."""
        start = time.perf_counter()
        for _ in range(steps):
            self._step(*self.batches.pop(0))
        return steps * self.spec["batch"] / (time.perf_counter() - start)

    def _step(self, source: torch.Tensor, target: torch.Tensor) -> None:
        with torch.autocast("cpu", torch.bfloat16, enabled=self.spec["autocast"]):
            loss = nn.functional.cross_entropy(
                self.forward(source, target).flatten(0, 1),
                target.flatten(),
                ignore_index=PAD,
                label_smoothing=self.spec["label_smoothing"],
            )
        loss.backward()
        if self.spec["grad_norm_clip"]:
            nn.utils.clip_grad_norm_(self.model.parameters(), self.spec["grad_norm_clip"])
        self.optimizer.step()
        self.optimizer.zero_grad()


if __name__ == "__main__":
    workers.serve(Contender)
