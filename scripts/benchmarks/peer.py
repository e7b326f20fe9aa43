"""The same job in PyTorch, as an expert would do it. Needs timm and scikit-learn.

    peer.py timm SOURCE [--model resnet18.tv_in1k] [--epochs 5] [--lr 3e-4]
    peer.py frozen SOURCE --model convnext_tiny.fb_in22k_ft_in1k

`timm` fine-tunes every layer: channels-last, fused AdamW, one cycle. `frozen` fits a logistic
regression to the backbone's output. SOURCE holds train/ and test/ class directories, or is a
table of path, label and split whose labels are numbers, or tags joined by semicolons.
It uses a CUDA GPU if there is one, and runs on Python 3.12 or later.
"""

import argparse
import csv
import json
import os
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import timm
import torch
from torch.nn import functional
from torchvision.datasets.folder import default_loader

HAS_CUDA = torch.cuda.is_available()
DEVICE = "cuda" if HAS_CUDA else "cpu"
CORE_COUNT = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
WORKER_COUNT = min(CORE_COUNT or 1, 16) if HAS_CUDA else 1  # a CPU's other cores run the model
HALF_DTYPE = (
    torch.float16 if HAS_CUDA and not torch.cuda.is_bf16_supported(False) else torch.bfloat16
)
torch.backends.cudnn.benchmark = True


class ImageDataset(torch.utils.data.Dataset):
    def __init__(self, rows: list[tuple[Path, Any]], transform: Any) -> None:
        self.rows, self.transform = rows, transform

    def __len__(self) -> int:
        return len(self.rows)

    def __getitem__(self, index: int) -> tuple[Any, Any]:
        path, target = self.rows[index]
        return self.transform(default_loader(str(path))), target


def read_source(source: Path) -> tuple[str, int, dict[str, list[tuple[Path, Any]]]]:
    """The task, the number of outputs, and each split's images with their targets."""
    splits: dict[str, list[tuple[Path, Any]]] = {"train": [], "test": []}
    if source.is_dir():
        classes = sorted(directory.name for directory in (source / "train").iterdir())
        for split, rows in splits.items():
            rows += [(p, classes.index(p.parent.name)) for p in sorted(source.glob(f"{split}/*/*"))]
        return "classes", len(classes), splits
    _, *table = csv.reader(source.read_text().splitlines())
    tags = sorted({tag for _, label, _ in table for tag in label.split(";")})
    task = "tags" if any(";" in label for _, label, _ in table) else "number"
    for path, label, split in table:
        target = [tag in label.split(";") for tag in tags] if task == "tags" else [float(label)]
        splits[split].append((source.parent / path, np.array(target, np.float32)))
    return task, len(target), splits


def move_to_device(value: Any) -> Any:
    """Move a model or a batch of images to `DEVICE`, in the channels-last layout."""
    return value.to(DEVICE, non_blocking=True).to(memory_format=torch.channels_last)


def compute_outputs(model: Any, images: Any, is_float32: bool) -> Any:
    with torch.autocast(DEVICE, HALF_DTYPE, enabled=not is_float32):
        return model(move_to_device(images)).float()


def create_loader(
    model: Any,
    rows: list[tuple[Path, Any]],
    is_training: bool,
    batch_size: int = 32,
    worker_count: int = WORKER_COUNT,
) -> Any:
    options = {"is_training": True, "scale": (0.4, 1), "color_jitter": None} if is_training else {}
    transform = timm.data.create_transform(**timm.data.resolve_model_data_config(model), **options)
    return torch.utils.data.DataLoader(
        ImageDataset(rows, transform),
        batch_size,
        shuffle=is_training,
        num_workers=worker_count,
        pin_memory=HAS_CUDA,
        drop_last=is_training,
        persistent_workers=is_training,
    )


def predict_rows(model: Any, rows: list[tuple[Path, Any]], args: argparse.Namespace) -> np.ndarray:
    loader, model = create_loader(model, rows, False), model.eval()
    with torch.inference_mode():
        outputs = [compute_outputs(model, images, args.fp32) for images, _ in loader]
        return torch.cat(outputs).cpu().numpy()


def run_training_steps(
    model: Any, task: str, batches: Iterator[Any], step_count: int, args: argparse.Namespace
) -> None:
    head = {*model.get_classifier().parameters()}
    groups = [[p for p in model.parameters() if (p in head) == last] for last in (False, True)]
    optimizer = torch.optim.AdamW([{"params": group} for group in groups], fused=True)
    scaler = torch.amp.GradScaler(DEVICE, enabled=torch.float16 == HALF_DTYPE)
    cycle = torch.optim.lr_scheduler.OneCycleLR(
        optimizer, [args.lr, 10 * args.lr], step_count, pct_start=0.2
    )
    losses: dict[str, Any] = {
        "classes": torch.nn.CrossEntropyLoss(label_smoothing=0.1),
        "tags": functional.binary_cross_entropy_with_logits,
        "number": functional.mse_loss,
    }
    for images, targets in batches:
        optimizer.zero_grad()
        outputs = compute_outputs(model, images, args.fp32)
        scaler.scale(losses[task](outputs, targets.to(DEVICE, non_blocking=True))).backward()
        scaler.step(optimizer)
        scaler.update()
        cycle.step()


def compute_metric(task: str, outputs: np.ndarray, labels: np.ndarray) -> float:
    if task == "classes":
        return float((outputs.argmax(1) == labels).mean())
    from sklearn import metrics

    return float(
        (metrics.r2_score if task == "number" else metrics.average_precision_score)(labels, outputs)
    )


def main() -> None:
    parser = argparse.ArgumentParser(usage=__doc__)
    parser.add_argument("method", choices=("timm", "frozen"))
    parser.add_argument("source", type=Path)
    parser.add_argument("--model", default="resnet18.tv_in1k")
    parser.add_argument("--epochs", type=int, default=5)
    parser.add_argument("--lr", type=float, default=3e-4)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--fp32", action="store_true", help="for a CPU that lacks bfloat16")
    args = parser.parse_args()
    args.fp32 &= not HAS_CUDA
    torch.manual_seed(args.seed)
    task, count, splits = read_source(args.source)
    model: Any = timm.create_model(
        args.model, True, num_classes=count if args.method == "timm" else 0
    )
    model = move_to_device(model)
    labels, test_labels = (np.array([target for _, target in rows]) for rows in splits.values())
    if args.method == "timm":
        loader = create_loader(model, splits["train"], True)
        batches = (batch for _ in range(args.epochs) for batch in loader)
        run_training_steps(model, task, batches, args.epochs * len(loader), args)
        outputs = predict_rows(model, splits["test"], args)
    else:
        from sklearn import linear_model, pipeline, preprocessing

        regression = linear_model.LogisticRegression(C=0.05, max_iter=1000)
        head = pipeline.make_pipeline(preprocessing.StandardScaler(), regression)
        head.fit(predict_rows(model, splits["train"], args), labels)
        outputs = head.predict_proba(predict_rows(model, splits["test"], args))
    print(json.dumps({"figure": compute_metric(task, outputs, test_labels)}))


if __name__ == "__main__":
    main()
