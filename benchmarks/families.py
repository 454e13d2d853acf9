"""A dozen families of models that the race does not have, each in a small published size. Their weights are random.

make bench-families
"""

from __future__ import annotations

import runpy
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

Workload = runpy.run_path(str(Path(__file__).with_name("workloads.py")))["Workload"]
WORKLOADS: dict[str, Callable[[], Any]] = {}


def workload(build: Callable[[], Any]) -> Callable[[], Any]:
    WORKLOADS[build.__name__] = build
    return build


def inference(model: nn.Module, **inputs: Tensor) -> Any:
    """Give batch norms the statistics of real activations, without which values dwindle to subnormals."""
    norms = [module for module in model.eval().modules() if isinstance(module, nn.BatchNorm1d | nn.BatchNorm2d)]
    for norm in norms:
        norm.reset_parameters()

    def calibrate(norm: Any, arguments: tuple[Tensor]) -> None:
        norm.running_var.fill_(arguments[0].square().mean())

    hooks = [norm.register_forward_pre_hook(calibrate) for norm in norms]
    if hooks:
        with torch.no_grad():
            model(**inputs)
    for hook in hooks:
        hook.remove()
    return Workload(model, inputs)


def image(height: int, width: int) -> Tensor:
    return torch.randn(1, 3, height, width)


# Detection


class BestScores(nn.Module):
    """A detector's score for each class. The order of its queries comes from a `topk`, which rounding can change."""

    def __init__(self, detector: nn.Module) -> None:
        super().__init__()
        self.detector = detector

    def forward(self, pixel_values: Tensor) -> Tensor:
        return self.detector(pixel_values).logits.amax(1)


@workload
def d_fine() -> Any:
    """D-FINE nano, of the RT-DETR line: concatenations, depthwise 5x5 windows and deformable attention."""
    from transformers import DFineConfig, DFineForObjectDetection, HGNetV2Config

    backbone = HGNetV2Config(
        stem_channels=[3, 16, 16], stage_in_channels=[16, 64, 256, 512], stage_mid_channels=[16, 32, 64, 128],
        stage_out_channels=[64, 256, 512, 1024], hidden_sizes=[64, 256, 512, 1024], stage_num_blocks=[1, 1, 2, 1],
        stage_numb_of_layers=[3, 3, 3, 3], use_learnable_affine_block=True, out_indices=[3, 4],
    )  # fmt: skip
    config = DFineConfig(
        backbone_config=backbone, freeze_backbone_batch_norms=False, num_labels=80, encoder_hidden_dim=128,
        encoder_in_channels=[512, 1024], feat_strides=[16, 32], encode_proj_layers=[1], encoder_ffn_dim=512,
        hidden_expansion=0.34, depth_mult=0.5, d_model=128, decoder_in_channels=[128, 128], decoder_ffn_dim=512,
        num_feature_levels=2, decoder_n_points=[6, 6], decoder_layers=3,
    )  # fmt: skip
    return inference(BestScores(DFineForObjectDetection(config)), pixel_values=image(640, 640))


@workload
def yolos() -> Any:
    """YOLOS-tiny: a plain transformer over 869 tokens, whose position embeddings are resized in each call."""
    from transformers import YolosConfig, YolosForObjectDetection

    config = YolosConfig(
        hidden_size=192, num_attention_heads=3, intermediate_size=768, image_size=[800, 1333], num_labels=91,
        use_mid_position_embeddings=False,
    )  # fmt: skip
    return inference(YolosForObjectDetection(config), pixel_values=image(384, 512))


# Segmentation and depth


@workload
def segformer() -> Any:
    """SegFormer-B0: tokens become an image and back round each depthwise convolution."""
    from transformers import SegformerConfig, SegformerForSemanticSegmentation

    return inference(SegformerForSemanticSegmentation(SegformerConfig(num_labels=150)), pixel_values=image(512, 512))


@workload
def deeplab() -> Any:
    """DeepLabV3 on MobileViT-XS: inverted residuals, attention over unfolded patches, and dilated windows."""
    from transformers import MobileViTConfig, MobileViTForSemanticSegmentation

    config = MobileViTConfig(
        hidden_sizes=[96, 120, 144], neck_hidden_sizes=[16, 32, 48, 64, 80, 96, 384], output_stride=16, num_labels=21
    )
    return inference(MobileViTForSemanticSegmentation(config), pixel_values=image(320, 320))


@workload
def depth_anything() -> Any:
    """Depth Anything Small: DINOv2, and a decoder that resizes between its convolutions."""
    from transformers import DepthAnythingConfig, DepthAnythingForDepthEstimation

    model = DepthAnythingForDepthEstimation(DepthAnythingConfig())
    nn.init.ones_(model.head.conv3.bias)  # or its last ReLU may leave nothing
    return inference(model, pixel_values=image(266, 266))


# Classification


@workload
def swin() -> Any:
    """Swin-T: attention in shifted windows."""
    from transformers import SwinConfig, SwinModel

    return inference(SwinModel(SwinConfig()), pixel_values=image(224, 224))


@workload
def efficientnet() -> Any:
    """EfficientNet-B0: depthwise 3x3 and 5x5 windows, SiLU, and squeeze-and-excitation."""
    from transformers import EfficientNetConfig, EfficientNetModel

    config = EfficientNetConfig(width_coefficient=1.0, depth_coefficient=1.0, hidden_dim=1280, image_size=224)
    return inference(EfficientNetModel(config), pixel_values=image(224, 224))


# Diffusion


@workload
def ddpm_unet() -> Any:
    """One step of DDPM's U-Net for CIFAR-10: group norms, skip connections and attention between convolutions."""
    from diffusers import UNet2DModel

    model = UNet2DModel(
        sample_size=32, block_out_channels=(128, 256, 256, 256), attention_head_dim=None, downsample_padding=0,
        down_block_types=("DownBlock2D", "AttnDownBlock2D", "DownBlock2D", "DownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "AttnUpBlock2D", "UpBlock2D"),
    )  # fmt: skip
    return inference(model, sample=image(32, 32), timestep=torch.tensor([500]))


@workload
def dit() -> Any:
    """One step of DiT-S/2: a transformer whose norms are modulated by the time and the class."""
    from diffusers import DiTTransformer2DModel

    model = DiTTransformer2DModel(num_attention_heads=6, attention_head_dim=64, num_layers=12, out_channels=8)
    latents = torch.randn(1, 4, 32, 32)
    return inference(model, hidden_states=latents, timestep=torch.tensor([500]), class_labels=torch.tensor([7]))


# Speech


@workload
def hifigan() -> Any:
    """SpeechT5's vocoder, on half a second: transposed and dilated 1-d convolutions."""
    from transformers import SpeechT5HifiGan, SpeechT5HifiGanConfig

    model = SpeechT5HifiGan(SpeechT5HifiGanConfig())
    for module in model.modules():
        if isinstance(module, nn.Conv1d | nn.ConvTranspose1d):
            module.reset_parameters()
    return inference(model, spectrogram=torch.randn(1, 32, 80))


@workload
def conformer() -> Any:
    """Conformer-CTC Small's widths and half its layers, on ten seconds: relative positions, and windows of 31."""
    from transformers import ParakeetEncoder, ParakeetEncoderConfig

    config = ParakeetEncoderConfig(
        hidden_size=176, num_hidden_layers=8, num_attention_heads=4, intermediate_size=704, conv_kernel_size=31,
        subsampling_factor=4, subsampling_conv_channels=176,
    )  # fmt: skip
    return inference(ParakeetEncoder(config), input_features=torch.randn(1, 1000, 80))


# State-space models


@workload
def mamba() -> Any:
    """Two layers of Mamba-130M, on 64 tokens. An export unrolls the scan, so its time grows with both."""
    from transformers import MambaConfig, MambaModel

    model = MambaModel(MambaConfig(num_hidden_layers=2, vocab_size=8192, use_cache=False))
    return inference(model, input_ids=torch.randint(8192, (1, 64)))
