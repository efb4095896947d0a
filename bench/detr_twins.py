"""Fine-tunes a pretrained DETR beside a patched twin, on the same batches, and shows how far apart they get."""

import argparse
import copy
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import yaml
from PIL import Image
from transformers import AutoImageProcessor, AutoModelForObjectDetection

from smoothciou_kernels.transformers import patch

from . import measure


def batches(folder: Path, size: int, device: torch.device, processor: Any) -> Iterator[dict[str, Any]]:
    """Shuffled, from a YOLO data set's images/train and labels/train. Images must share one size, which they keep."""
    files = sorted((folder / "images" / "train").iterdir())
    for chosen in torch.randperm(len(files), generator=torch.Generator().manual_seed(0)).split(size):
        images, labels = [], []
        for file in (files[index] for index in chosen):
            images.append(Image.open(file).convert("RGB"))
            words = (folder / "labels" / "train" / f"{file.stem}.txt").read_text().split()
            rows = torch.tensor([float(word) for word in words], device=device).view(-1, 5)
            labels.append({"class_labels": rows[:, 0].long(), "boxes": rows[:, 1:]})
        inputs = processor(images, do_resize=False, return_tensors="pt")
        yield {**inputs.to(device=device, dtype=torch.get_default_dtype()), "labels": labels}


def distance(first: torch.nn.Module, second: torch.nn.Module) -> float:
    with torch.no_grad():
        gaps = [torch.dist(a, b) for a, b in zip(first.parameters(), second.parameters(), strict=True)]
    return torch.stack(gaps).norm().item()


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser("python -m bench.detr_twins", description=__doc__)
    parser.add_argument("data", type=Path, help="a YOLO data set's folder, with data.yaml")
    parser.add_argument("--model", default="facebook/detr-resnet-50")
    parser.add_argument("--batch", type=int, default=2)
    parser.add_argument("--steps", type=int, default=12)
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--control", action="store_true", help="add a stock twin that differs only in its rounding")
    parser.add_argument("--device", default="cuda" if torch.cuda.is_available() else "cpu")
    parser.add_argument("--threads", type=int, default=1, help="CPU threads (default 1)")
    args = parser.parse_args(argv)
    device = measure.prepare(args)
    classes = len(yaml.safe_load((args.data / "data.yaml").read_bytes())["names"])
    warnings.filterwarnings("error", "The loss of this")  # or stock would be compared with itself
    torch.manual_seed(0)
    start = AutoModelForObjectDetection.from_pretrained(
        args.model, num_labels=classes, auxiliary_loss=True, ignore_mismatched_sizes=True
    ).to(device, dtype := getattr(torch, args.dtype))
    torch.set_default_dtype(dtype)  # transformers makes its class weights in it
    twins = {"stock": copy.deepcopy(start).train(), "patched": patch(copy.deepcopy(start)).train()}
    if args.control:
        twins["control"] = copy.deepcopy(start).train()
    optimisers = [torch.optim.AdamW(twin.parameters(), 1e-5, weight_decay=1e-4, fused=True) for twin in twins.values()]
    loader = batches(args.data, args.batch, device, AutoImageProcessor.from_pretrained(args.model))

    print("step", *(f"{name:>12}{'gap':>9}" for name in twins))
    for step, batch in zip(range(1, args.steps + 1), loader, strict=False):
        losses = []
        for (name, twin), optimiser in zip(twins.items(), optimisers, strict=True):
            torch.manual_seed(step)  # the same dropout
            loss = twin(**batch).loss
            (3 * loss if name == "control" else loss).backward()  # clipping undoes the factor, all but its rounding
            torch.nn.utils.clip_grad_norm_(twin.parameters(), 0.1)
            optimiser.step()
            optimiser.zero_grad()
            losses.append(loss.item())
        print(f"{step:>4}", *(f"{loss:>12.6f}{abs(loss / losses[0] - 1):>9.1e}" for loss in losses), flush=True)
    stock = twins.pop("stock")
    print(f"Stock's weights moved {distance(start, stock):.3g}.")
    for name, twin in twins.items():
        print(f"The {name} twin's are {distance(stock, twin):.3g} from them.")


if __name__ == "__main__":
    main()
