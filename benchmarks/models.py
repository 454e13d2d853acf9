"""More workloads, to check that speed holds beyond the race's own models. Their weights are random.

python benchmarks/race.py --workloads benchmarks/models.py
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn

Workload = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["Workload"]
WORKLOADS: dict[str, Callable[[], Any]] = {}


def workload(build: Callable[[], Any]) -> Callable[[], Any]:
    WORKLOADS[build.__name__] = build
    return build


def calibrated(model: nn.Module, **inputs: Tensor) -> Any:
    """With the statistics of real activations in its batch norms, without which values dwindle to subnormals."""
    for module in model.modules():
        if isinstance(module, nn.BatchNorm2d):
            module.momentum = 1.0
    with torch.no_grad():
        model.train()(**inputs)
    return Workload(model.eval(), inputs)


@workload
def mobilenet_v2() -> Any:
    """Depthwise 3x3 windows between thin 1x1 convolutions."""
    from transformers import MobileNetV2Config, MobileNetV2Model

    return calibrated(MobileNetV2Model(MobileNetV2Config()), pixel_values=torch.randn(1, 3, 224, 224))


@workload
def convnext() -> Any:
    """Depthwise 7x7 windows, with layer norms and linear layers over the channels."""
    from transformers import ConvNextConfig, ConvNextModel

    return Workload(ConvNextModel(ConvNextConfig()).eval(), {"pixel_values": torch.randn(1, 3, 224, 224)})


@workload
def wav2vec2() -> Any:
    """Three seconds of speech: strided and grouped 1-d convolutions, then four layers over 149 frames."""
    from transformers import Wav2Vec2Config, Wav2Vec2Model

    return Workload(Wav2Vec2Model(Wav2Vec2Config(num_hidden_layers=4)).eval(), {"input_values": torch.randn(1, 48_000)})


@workload
def whisper_encoder() -> Any:
    """The size of whisper-tiny. Attention over 1500 frames takes two fifths of its arithmetic."""
    from transformers import WhisperConfig, WhisperModel

    return Workload(WhisperModel(WhisperConfig()).encoder.eval(), {"input_features": torch.randn(1, 80, 3000)})


@workload
def ragged_bert() -> Any:
    """No size fills a whole tile or vector."""
    from transformers import BertConfig, BertModel

    config = BertConfig(hidden_size=330, num_attention_heads=5, intermediate_size=1301, num_hidden_layers=4)
    return Workload(BertModel(config).eval(), {"input_ids": torch.randint(1000, 20000, (3, 77))})


class UNet(nn.Module):
    def __init__(self, widths: tuple[int, ...] = (24, 48, 96, 192)) -> None:
        super().__init__()
        pairs = list(zip(widths, widths[1:]))
        self.stem, self.head = self.block(3, widths[0], 1), nn.Conv2d(widths[0], 3, 1)
        self.downs = nn.ModuleList(self.block(thin, wide, 2) for thin, wide in pairs)
        self.ups = nn.ModuleList(nn.ConvTranspose2d(wide, thin, 4, 2, 1) for thin, wide in reversed(pairs))
        self.merges = nn.ModuleList(self.block(2 * thin, thin, 1) for thin, _ in reversed(pairs))

    @staticmethod
    def block(inputs: int, outputs: int, stride: int) -> nn.Module:
        return nn.Sequential(nn.Conv2d(inputs, outputs, 3, stride, 1, bias=False), nn.BatchNorm2d(outputs), nn.ReLU())

    def forward(self, image: Tensor) -> Any:
        skips = [self.stem(image)]
        for down in self.downs:
            skips.append(down(skips[-1]))
        x = skips.pop()
        for up, merge in zip(self.ups, self.merges):
            x = merge(torch.cat([up(x), skips.pop()], 1))
        return SimpleNamespace(loss=(self.head(x) - image).square().mean()) if self.training else self.head(x)


@workload
def unet() -> Any:
    """Transposed convolutions and skip connections."""
    return calibrated(UNet(), image=torch.randn(1, 3, 152, 200))


@workload
def train_unet() -> Any:
    return Workload(UNet().train(), {"image": torch.randn(4, 3, 64, 64)}, "train")
