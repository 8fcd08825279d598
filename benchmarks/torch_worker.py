"""A tuned PyTorch trainer: data on the device, batched augmentation, channels last, fused AdamW."""

import math
import time
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from benchmarks import torch_models, workers


class Contender:
    def __init__(self, spec: dict[str, Any]) -> None:
        self.spec, self.device = spec, torch.device(spec.get("device", "cpu"))
        torch.manual_seed(0)
        torch.backends.cudnn.benchmark = True
        self.images, self.labels = self._load("train")
        model = torch_models.build(spec["model"], list(self.images.shape[1:]), spec["classes"])
        self.model = model.to(self.device, memory_format=torch.channels_last)
        self.forward = torch.compile(self.model) if spec["compile"] else self.model
        decays = {
            name: value.ndim > 1 and "pos" not in name for name, value in model.named_parameters()
        }
        groups = [
            {
                "params": [v for n, v in model.named_parameters() if decays[n] == on],
                "weight_decay": spec["weight_decay"] * on,
            }
            for on in (True, False)
        ]
        self.optimizer = torch.optim.AdamW(groups, spec["base_lr"], fused=True)
        self.mean, self.std = (
            255 * torch.tensor(spec[name], device=self.device) for name in ("mean", "std")
        )
        self.batches = self._batches()

    def version(self) -> str:
        return torch.__version__

    def speed(self, steps: int) -> float:
        """Images per second."""
        start = time.perf_counter()
        for _ in range(steps):
            loss = self._step()
        loss.item()
        return steps * self.spec["batch"] / (time.perf_counter() - start)

    def train_for(self, seconds: float) -> int:
        """Warms up for a tenth of the time and decays by a cosine. Returns the number of steps."""
        start, steps = time.perf_counter(), 0
        while (done := (time.perf_counter() - start) / seconds) < 1:
            share = min(10 * done, (1 + math.cos(math.pi * max(done - 0.1, 0) / 0.9)) / 2)
            for group in self.optimizer.param_groups:
                group["lr"] = share * self.spec["base_lr"]
            self._step()
            steps += 1
        return steps

    @torch.no_grad()
    def accuracy(self, split: str) -> float:
        images, labels = self._load(split)
        self.model.eval()
        guesses = torch.cat([self.model(self._normalize(x)).argmax(1) for x in images.split(250)])
        self.model.train()
        return (guesses == labels).sum().item() / len(labels)

    def matmul_rate(self, side: int) -> float:
        matrix = torch.randn(side, side).to(
            torch.bfloat16 if self.spec["autocast"] else torch.float
        )
        return workers.best_rate(lambda: matrix @ matrix, 2 * side**3)

    def _step(self) -> torch.Tensor:
        images, labels = next(self.batches)
        with torch.autocast(self.device.type, torch.bfloat16, enabled=self.spec["autocast"]):
            logits = self.forward(images)
            loss = functional.cross_entropy(
                logits, labels, label_smoothing=self.spec["label_smoothing"]
            )
        loss.backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss.detach()

    def _batches(self) -> Iterator[tuple[torch.Tensor, torch.Tensor]]:
        """One gather does the flip, the reflected padding and the crop."""
        batch, shift, device = self.spec["batch"], self.spec["crop"], self.device
        if len(self.images) < batch:
            raise SystemExit(f"The dataset is smaller than one batch of {batch}.")

        def shifted(size: int) -> torch.Tensor:
            offsets = torch.randint(-shift, shift + 1, (batch, 1), device=device)
            places = (torch.arange(size, device=device) + offsets).abs()
            return torch.minimum(places, 2 * (size - 1) - places)

        while True:
            order = torch.randperm(len(self.images), device=device)
            for chosen in order[: len(order) // batch * batch].view(-1, batch):
                rows, columns = map(shifted, self.images.shape[1:3])
                flips = torch.rand(batch, 1, device=device) < 0.5
                columns = torch.where(flips, columns.flip(1), columns)
                images = self.images[chosen[:, None, None], rows[:, :, None], columns[:, None, :]]
                yield self._normalize(images), self.labels[chosen]

    def _normalize(self, images: torch.Tensor) -> torch.Tensor:
        return ((images - self.mean) / self.std).permute(0, 3, 1, 2)  # stays channels last

    def _load(self, split: str) -> tuple[torch.Tensor, torch.Tensor]:
        with np.load(self.spec["data"]) as data:
            images, labels = (torch.from_numpy(data[f"{split}_{x}"]) for x in ("images", "labels"))
        return images.to(self.device), labels.long().to(self.device)


if __name__ == "__main__":
    workers.serve(Contender)
