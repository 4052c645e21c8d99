"""orthogonium on the images that `images.py` hands over. It runs in an environment of its own:

    pip install torch orthogonium schedulefree

The layers, the loss and the optimiser are those of its CIFAR-10 demonstration, in its robust
setting. That network has width 256 and depth 12, and is meant for a GPU; on a CPU a smaller one
gets further in the same time.
"""

import json
import math
import sys
import time

import numpy as np
import schedulefree
import torch
from orthogonium.layers.conv.AOC import AdaptiveOrthoConv2d
from orthogonium.layers.custom_activations import MaxMin
from orthogonium.layers.linear import OrthoLinear
from orthogonium.losses import LossXent
from orthogonium.model_factory.classparam import ClassParam
from orthogonium.model_factory.models_factory import PatchBasedExapandedCNN

RADIUS, SPREAD, BATCH, SHIFT = 36 / 255, 0.1983, 256, 2
# Its demonstration uses mixed precision, which would only slow an older CPU down.
HAS_FAST_BFLOAT16 = torch.backends.cpu.get_cpu_capability() == "AVX512"


def network(width: int, depth: int, patch: int) -> torch.nn.Module:
    side = 32 // patch
    pool = dict(in_channels=width, out_channels=width, groups=width // 2, padding=0, bias=False)
    return PatchBasedExapandedCNN(
        img_shape=(3, 32, 32), dim=width, depth=depth, kernel_size=3, patch_size=patch,
        expand_factor=2, groups=None, n_classes=10, skip=True, act=ClassParam(MaxMin), norm=None,
        conv=ClassParam(AdaptiveOrthoConv2d, bias=False, padding="same", padding_mode="zeros"),
        pool=ClassParam(AdaptiveOrthoConv2d, kernel_size=side, stride=side, **pool),
        lin=ClassParam(OrthoLinear, bias=False),
    )  # fmt: skip


def moved(images: torch.Tensor) -> torch.Tensor:
    padded = torch.nn.functional.pad(images, (SHIFT,) * 4, "replicate")
    corners = torch.randint(2 * SHIFT + 1, (len(images), 2)).tolist()
    crops = torch.stack(
        [x[:, i : i + 32, j : j + 32] for x, (i, j) in zip(padded, corners, strict=True)]
    )
    return torch.where(torch.rand(len(images), 1, 1, 1) < 0.5, crops.flip(3), crops)


def main(path: str, seconds: float, *size: int) -> None:
    torch.manual_seed(0)
    arrays = {name: torch.from_numpy(array) for name, array in np.load(path).items()}
    mean = arrays["x_train"][::10].float().mean((0, 1, 2))
    scaled = lambda pixels: ((pixels - mean) / (255 * SPREAD)).permute(0, 3, 1, 2)
    model = network(*size)
    loss = LossXent(10, offset=math.sqrt(2) / SPREAD * 2 * RADIUS, temperature=0.25)
    optimizer = schedulefree.AdamWScheduleFree(model.parameters(), lr=5e-3, weight_decay=0)
    # It has no schedule, so it can stop at any step.
    optimizer.train()
    start, steps = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        batch = torch.randint(len(arrays["y_train"]), (BATCH,))
        optimizer.zero_grad()
        with torch.autocast("cpu", torch.bfloat16, enabled=HAS_FAST_BFLOAT16):
            logits = model(moved(scaled(arrays["x_train"][batch])))
        loss(logits.float(), arrays["y_train"][batch].long()).backward()
        optimizer.step()
        steps += 1
    result = {"seconds": time.perf_counter() - start, "steps": steps}
    optimizer.eval()
    with torch.no_grad(), torch.nn.utils.parametrize.cached():
        logits = torch.cat([model(scaled(part)) for part in arrays["x_test"].split(BATCH)])
    top = logits.topk(2)
    is_right = top.indices[:, 0] == arrays["y_test"]
    radii = (top.values[:, 0] - top.values[:, 1]) * SPREAD / math.sqrt(2)
    scores = {"clean": is_right, "proved": is_right & (radii > RADIUS)}
    print(
        json.dumps(
            result | {name: 100 * hits.float().mean().item() for name, hits in scores.items()}
        )
    )


if __name__ == "__main__":
    main(sys.argv[1], float(sys.argv[2]), *map(int, sys.argv[3:]))
