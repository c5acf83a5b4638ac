"""The feature layers of ResNet-18 and ResNet-34, with the weight names that timm gives them.

timm has these too, but importing it takes longer than predicting a small scan does.
"""

from torch import Tensor, nn
from torch.nn import functional

BLOCKS_PER_STAGE = {"resnet18": (2, 2, 2, 2), "resnet34": (3, 4, 6, 3)}
_CHANNELS = (64, 64, 128, 256, 512)


class ResidualBlock(nn.Module):
    def __init__(self, in_channels: int, channels: int, stride: int) -> None:
        super().__init__()
        self.conv1 = nn.Conv2d(in_channels, channels, 3, stride, padding=1, bias=False)
        self.bn1 = nn.BatchNorm2d(channels)
        self.conv2 = nn.Conv2d(channels, channels, 3, padding=1, bias=False)
        self.bn2 = nn.BatchNorm2d(channels)
        self.downsample = nn.Sequential()
        if stride > 1:
            self.downsample.append(nn.Conv2d(in_channels, channels, 1, stride, bias=False))
            self.downsample.append(nn.BatchNorm2d(channels))

    def forward(self, features: Tensor) -> Tensor:
        inner = self.bn2(self.conv2(self.bn1(self.conv1(features)).relu_()))
        return inner.add_(self.downsample(features)).relu_()


class ResNet(nn.Module):
    """Returns the features at strides 2, 4, 8 and so on, up to ``2**levels``."""

    def __init__(self, architecture: str, in_channels: int, levels: int) -> None:
        super().__init__()
        self.channels = {2 << level: width for level, width in enumerate(_CHANNELS[:levels])}
        self.conv1 = nn.Conv2d(in_channels, _CHANNELS[0], 7, stride=2, padding=3, bias=False)
        self.bn1 = nn.BatchNorm2d(_CHANNELS[0])
        for stage, block_count in enumerate(BLOCKS_PER_STAGE[architecture][: levels - 1], 1):
            previous_width, width = _CHANNELS[stage - 1 : stage + 1]
            first_block = ResidualBlock(previous_width, width, stride=1 if stage == 1 else 2)
            remaining_blocks = (ResidualBlock(width, width, 1) for _ in range(block_count - 1))
            self.add_module(f"layer{stage}", nn.Sequential(first_block, *remaining_blocks))

    def forward(self, stack: Tensor) -> list[Tensor]:
        levels = [self.bn1(self.conv1(stack)).relu_()]
        for stage in range(1, len(self.channels)):
            features = functional.max_pool2d(levels[0], 3, 2, 1) if stage == 1 else levels[-1]
            levels.append(self.get_submodule(f"layer{stage}")(features))
        return levels
