"""Real pictures: the defaults on sets that are not tidy web photos, beside two peers.

The peers are a logistic regression on DINOv2-S's final token, and a fine-tuned ResNet-18. Every
contender is scored on the same images. This measures accuracy, so lowkey's cache stays warm.
"""

import io
import tempfile
from dataclasses import replace
from pathlib import Path

import numpy as np
import timm
import torch
import torch.nn.functional as F
from PIL import Image
from sklearn.linear_model import LogisticRegressionCV

import lowkey
from benchmarks.harness import print_table
from lowkey.audit.metrics import score
from lowkey.augment.pipeline import normalize
from lowkey.data.loading import load_images
from lowkey.data.pictures import opened
from lowkey.data.related import with_related
from lowkey.data.sources import open_source
from lowkey.data.view import View
from lowkey.devices import pick_dtype
from lowkey.models.network import ModelSpec
from lowkey.models.pretrained import build_timm, load_pretrained, pretrained_input
from lowkey.runs.folder import Run
from lowkey.training.features import FrozenFeatures

DINO = "timm/vit_small_patch14_dinov2.lvd142m"
TUTORIAL_MODEL = "resnet18.a1_in1k"
SETS = ("field/tiles", "field/solar-cells", "clothing")
# A CPU gets less to do: ResNet-18's image size and epochs, and the small sets' sizes.
RESNET = {"cpu": (128, 3), "cuda": (224, 10)}
SMALL_SETS = {
    "cpu": [("cifar10", 500), ("fashion", 500), ("cifar100", 1500), ("fashion", 4000)],
    "cuda": [(name, n) for name in ("cifar10", "cifar100", "fashion") for n in (500, 2000, 10_000)],
}
TEST_IMAGES = {"cpu": 500, "cuda": 10_000}
COPIES = 270


def logistic(source, device):
    """On the central 168 px, with the strength chosen by plain cross-validation."""
    spec = ModelSpec(DINO, 2, image_size=(168, 168))
    model, splits = build_timm(spec), load_images(source, View(168, 168, 3)).splits
    load_pretrained(model, spec)
    statistics = pretrained_input(DINO)[2:]
    view, dtype = splits["train"].store.view, pick_dtype("auto", device)
    frozen = FrozenFeatures(
        lowkey.Classifier(model.to(device), spec, ["a", "b"], view, *statistics, Path(), device), ()
    )
    train, test = (F.normalize(frozen(splits[s], dtype)).numpy() for s in ("train", "test"))
    fitted = LogisticRegressionCV(Cs=np.logspace(0, 3, 7), scoring="neg_log_loss", max_iter=1000)
    return torch.tensor(fitted.fit(train, splits["train"].labels).predict_log_proba(test))


def resnet(source, device):
    """One cycle of AdamW on whole pictures, with mirroring."""
    side, epochs = RESNET[device.type]
    splits = load_images(source, View(side, side, 3, 1.0, "squash")).splits
    torch.manual_seed(0)
    model = timm.create_model(TUTORIAL_MODEL, pretrained=True, num_classes=len(source.classes))
    model, train = model.to(device, memory_format=torch.channels_last), splits["train"]
    steps, statistics = -(-len(train) // 32), pretrained_input(f"timm/{TUTORIAL_MODEL}")[2:]
    optimizer = torch.optim.AdamW(model.parameters())
    schedule = torch.optim.lr_scheduler.OneCycleLR(optimizer, 2e-3, epochs * steps)

    def logits(pixels):
        dtype = pick_dtype("auto", device)
        with torch.autocast(device.type, dtype, enabled=dtype != torch.float32):
            return model(normalize(pixels.to(device), *statistics)).float().cpu()

    for rows in (r for _ in range(epochs) for r in torch.randperm(len(train)).tensor_split(steps)):
        pixels = train.take(rows)
        pixels[::2] = pixels[::2].flip(3)
        optimizer.zero_grad()
        F.cross_entropy(logits(pixels), train.labels[rows]).backward()
        optimizer.step()
        schedule.step()
    model.eval()
    with torch.no_grad():
        return torch.cat([logits(batch) for batch in splits["test"].batches(64)])


def field_sets(options, scratch):
    device, rows, flags = torch.device(options.device), [], []
    strangers = sorted((options.data / "field/strangers").iterdir())
    for name in SETS:
        source = open_source(options.data / name)
        run = lowkey.train(source, out=scratch / name, device=options.device)
        summary, ours = run.summary, Run(run.path).predictions("test")
        fair = [list(source.splits["test"].names).index(image) for image in ours.names]
        contenders = {
            "lowkey": run.calibrated(ours.logits),
            "Logistic regression": logistic(source, device)[fair],
            "ResNet-18": resnet(source, device)[fair],
        }
        shares = torch.tensor(summary["class_counts"]).log()
        for contender, logits in contenders.items():
            plain, balanced = score(logits, ours.labels), score(logits - shares, ours.labels)
            cells = f"{plain['accuracy']:.1%}", f"{plain['ece']:.3f}", f"{balanced['accuracy']:.1%}"
            rows.append([name, contender, *cells])
        test = summary["test"]
        flags.append(
            [
                name,
                f"{100 * (summary['val']['accuracy'] - test['accuracy']):.1f}",
                f"{test['leaked']} of {test['leaked'] + test['count']}",
                f"{(run.unfamiliarity(strangers) > 1).float().mean():.0%}",
                f"{test['unfamiliar'] / test['count']:.1%}",
            ]
        )
    print_table(["Set", "Contender", "Test accuracy", "ECE", "With balanced priors"], rows)
    header = ["Set", "Validation less test, points", "Leaked test images", "Strangers flagged"]
    print_table([*header, "Test images flagged"], flags)


def first_images(source, train, test):
    counts = {"train": train, "test": test}
    splits = {split: source.splits[split].select(np.arange(n)) for split, n in counts.items()}
    return replace(source, splits=splits)


def recipes(options, scratch):
    kind, rows = torch.device(options.device).type, []
    for name, count in SMALL_SETS[kind]:
        whole = open_source(options.fashion if name == "fashion" else options.data / name)
        source = first_images(whole, count, TEST_IMAGES[kind])

        def train(recipe, source=source, out=scratch / f"{name}-{count}"):
            return lowkey.train(source, out=out / str(recipe), recipe=recipe, device=options.device)

        default = train(None).summary
        chosen, other = ("photos", "small") if default["mode"] == "head" else ("small", "photos")
        accuracy = {chosen: default["test"]["accuracy"]}
        accuracy[other] = train(other).summary["test"]["accuracy"]
        rows.append([name, count, *(f"{accuracy[r]:.1%}" for r in ("small", "photos")), chosen])
    print_table(["Set", "Images", "From scratch", "Pretrained head", "Chosen"], rows)


def altered(picture, number):
    """In one of three sizes, by one of three filters, at one of three JPEG qualities."""
    scale, quality = (0.5, 0.75, 1.5)[number % 3], (50, 70, 90)[number // 9 % 3]
    resample = Image.Resampling[("BILINEAR", "BICUBIC", "LANCZOS")[number // 3 % 3]]
    with opened(picture) as image:
        encoded, size = io.BytesIO(), [round(scale * side) for side in image.size]
        image.convert("RGB").resize(size, resample).save(encoded, "JPEG", quality=quality)
    return encoded.getvalue()


def copies(options):
    rows = []
    for name in (*SETS, "cifar10"):
        source = open_source(options.data / name)
        train = source.splits["train"]
        planted = np.arange(COPIES) * len(train.labels) // COPIES
        pictures = list(map(altered, train.read(planted), range(COPIES)))
        test = open_source((pictures, [source.classes[0]] * COPIES)).leading
        side = 32 if name == "cifar10" else 168
        both = replace(source, splits={"train": train, "test": test})
        splits = with_related(load_images(both, View(side, side, 3, 1.0, "squash"))).splits
        found = splits["test"].copies == splits["train"].copies[planted]
        rows.append([name, f"{len(train.labels):,}", f"{found.float().mean():.1%}"])
    print_table(["Set", "Searched among", f"Of {COPIES} planted copies, found"], rows)


def main(options):
    with tempfile.TemporaryDirectory() as scratch:
        field_sets(options, Path(scratch))
        copies(options)
        recipes(options, Path(scratch))
