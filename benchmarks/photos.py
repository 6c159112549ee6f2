"""Photos: the default recipe against the tutorial's fine-tuned ResNet-18.

Both clocks run from the first decode to the fitted model, with the weights already downloaded
and nothing else cached. Scoring the test images is on neither clock.
"""

import os
import tempfile
import time
from pathlib import Path
from statistics import mean

from benchmarks.harness import in_process, print_table, synchronize

TUTORIAL_MODEL = "resnet18.a1_in1k"
NOISE_SEEDS = range(5)


def tutorial(folder, device):
    """ResNet-18 at 224 px, five epochs of AdamW, fed by ImageFolder's workers."""
    import timm
    import torch
    from torchvision import datasets, transforms

    from lowkey.audit.metrics import score

    def loader(split, *steps):
        normalize = transforms.Normalize(
            timm.data.IMAGENET_DEFAULT_MEAN, timm.data.IMAGENET_DEFAULT_STD
        )
        transform = transforms.Compose([*steps, transforms.ToTensor(), normalize])
        return torch.utils.data.DataLoader(
            datasets.ImageFolder(folder / split, transform),
            batch_size=32,
            shuffle=split == "train",
            num_workers=2,
            persistent_workers=True,
        )

    torch.manual_seed(0)
    train = loader(
        "train", transforms.RandomResizedCrop(224, (0.6, 1)), transforms.RandomHorizontalFlip()
    )
    classes = len(train.dataset.classes)
    model = timm.create_model(TUTORIAL_MODEL, pretrained=True, num_classes=classes).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), 1e-3)
    batches = iter(train)  # starting the workers is not counted against the tutorial
    start = None
    for epoch in range(5):
        for images, labels in train if epoch else batches:
            start = start or time.perf_counter()
            loss = torch.nn.functional.cross_entropy(model(images.to(device)), labels.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
    synchronize(device)
    seconds = time.perf_counter() - start

    model.eval()
    test = loader("test", transforms.Resize(256), transforms.CenterCrop(224))
    with torch.no_grad():
        logits = torch.cat([model(images.to(device)).cpu() for images, _ in test])
    return seconds, score(logits, torch.tensor(test.dataset.targets))


def download_weights():
    import tomllib
    from importlib.resources import files

    from lowkey.models.network import ModelSpec
    from lowkey.models.pretrained import build_timm, load_pretrained

    recipe = tomllib.loads((files("lowkey") / "recipes/photos.toml").read_text())
    size = recipe["data"]["image_size"]
    spec = ModelSpec(recipe["model"]["name"], 2, image_size=(size, size))
    load_pretrained(build_timm(spec), spec)


def ours(folder, device, flags):
    """All of `lowkey.train` on the training folder: building the model and saving the run too."""
    import timm  # noqa: F401  (imports are on neither clock)
    import torch

    from lowkey import train
    from lowkey.audit.metrics import score

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWKEY_CACHE"] = scratch
        start = time.perf_counter()
        classifier = train(folder / "train", out=Path(scratch, "run"), device=device, **flags)
        seconds = time.perf_counter() - start
        paths = sorted((folder / "test").glob("*/*"))
        labels = torch.tensor([classifier.classes.index(path.parent.name) for path in paths])
        return seconds, score(classifier.predict(paths).log(), labels)


def noisy(folder, device):
    import lowkey

    with tempfile.TemporaryDirectory() as scratch:
        os.environ["LOWKEY_CACHE"] = scratch
        flags = {"label_noise": "symmetric:0.3", "device": device}
        return [
            lowkey.train(folder, out=Path(scratch, str(seed)), seed=seed, **flags).summary
            for seed in NOISE_SEEDS
        ]


def race(options):
    folder, device = options.data / "clothing", options.device
    in_process(download_weights)
    results = {
        "Tutorial": in_process(tutorial, folder, device),
        "lowkey": in_process(ours, folder, device, {}),
        "lowkey, float32": in_process(ours, folder, device, {"set": ["train.precision=float32"]}),
    }
    baseline = results["Tutorial"][0]
    print_table(
        ["", "Seconds", "Speed-up", "Accuracy", "ECE"],
        [
            [name, f"{time:.1f}", f"{baseline / time:.1f}×", *cells(scores)]
            for name, (time, scores) in results.items()
        ],
    )


def noise(options):
    runs = in_process(noisy, options.data / "clothing", options.device)
    rows = [{**run["test"], "noise": run["noise_rate"]} for run in runs]
    rows.append({key: mean(row[key] for row in rows) for key in ("accuracy", "ece", "noise")})
    print_table(
        ["Seed, at 30% symmetric noise", "Accuracy", "ECE", "Fitted noise rate"],
        [
            [name, *cells(row), f"{row['noise']:.2f}"]
            for name, row in zip([*NOISE_SEEDS, "Mean"], rows, strict=True)
        ],
    )


def cells(scores):
    return f"{scores['accuracy']:.1%}", f"{scores['ece']:.3f}"


def main(options):
    race(options)
    noise(options)
