"""Fine-tuning with drop-path: timm's masking against skipping, in accuracy and in time

The arms of a seed start from the same weights and see the same batches. They take turns at each
step, on one thread, and are timed by the process's CPU time, so other work reaches them alike.
"""

import math
from statistics import mean, stdev
from time import perf_counter, process_time

from benchmarks.harness import in_process, print_table, synchronize

MODELS = {
    "ViT-Ti": "vit_tiny_patch16_224.augreg_in21k_ft_in1k",
    "ConvNeXt-Atto": "convnext_atto.d2_in1k",
}
# The last block's rate and the way to drop. 0.1 is usual for small models, and 0.4 for large ones.
ARMS = [(0.0, "none"), *((r, way) for r in (0.1, 0.4) for way in ("masking", "batch", "sample"))]
SEEDS, EPOCHS, BATCH_SIZE, SIZE, LEARNING_RATE = 3, 8, 32, 96, 3e-4
MARGIN = 12  # pixels by which a crop can move


def main(options):
    header = ["Model", "Rate", "Arm", "Validation", "Test", "Test less masking's", "Time"]
    rows = []
    for model in MODELS:
        runs = [
            in_process(fine_tune, model, ARMS, seed, EPOCHS, options.data, options.device)
            for seed in range(SEEDS)
        ]
        rows += [[model, *row] for row in summarize(runs)]
    print_table(header, rows)


def summarize(runs):
    """A row for each arm. Differences and times are against masking at the same rate and seed."""
    from scipy import stats

    for rate, way in ARMS:
        pairs = [(run[rate, way], run[rate or ARMS[1][0], "masking"]) for run in runs]
        scores = [[100 * own[split] for own, _ in pairs] for split in ("validation", "test")]
        gaps = [100 * (own["test"] - masking["test"]) for own, masking in pairs]
        margin = stats.t.ppf(0.975, len(gaps) - 1) * stdev(gaps) / math.sqrt(len(gaps))
        gap = f"{mean(gaps):+.1f} ({mean(gaps) - margin:+.1f} to {mean(gaps) + margin:+.1f})"
        yield [
            rate,
            way,
            *(f"{mean(values):.1f} ± {stdev(values):.1f}" for values in scores),
            "" if way == "masking" else gap,
            f"{mean(own['seconds'] / masking['seconds'] for own, masking in pairs):.1%}",
        ]


def fine_tune(model, arms, seed, epochs, data, device):
    """Each arm's seconds of training, and its accuracy after the last epoch."""
    import torch

    from lowkey.devices import keeping_freed_memory

    torch.set_num_threads(1)
    splits = load_photos(data / "clothing", device)
    images, labels = splits.pop("train")
    learners = {arm: Learner(MODELS[model], *arm, seed, device) for arm in arms}
    generator = torch.Generator().manual_seed(seed)
    steps = len(labels) // BATCH_SIZE
    with keeping_freed_memory():  # for all arms: page faults would drown a difference of 2%
        for step in range(epochs * steps):
            if step % steps == 0:
                batches = torch.randperm(len(labels), generator=generator).split(BATCH_SIZE)
            batch = batches[step % steps]
            x = augment(images[batch], generator)
            for arm in arms[:: 1 if step % 2 else -1]:
                learners[arm].step(x, labels[batch], step, epochs * steps)
    return {
        arm: {"seconds": each.seconds, **{n: each.accuracy(*split) for n, split in splits.items()}}
        for arm, each in learners.items()
    }


class Learner:
    """AdamW with a warm-up, and then a cosine. The head is new, and learns faster."""

    def __init__(self, name, rate, way, seed, device):
        import timm
        import torch

        from lowkey import StochasticDepth

        torch.manual_seed(seed)
        size = {"img_size": SIZE} if "patch" in name else {}
        model = timm.create_model(name, True, num_classes=10, drop_path_rate=rate, **size)
        self.model = model.to(device, memory_format=torch.channels_last)
        head = set(model.get_classifier().parameters())
        groups = [
            {"params": [p for p in model.parameters() if (p in head) == is_head], "peak": peak}
            for is_head, peak in ((False, LEARNING_RATE), (True, 10 * LEARNING_RATE))
        ]
        self.optimizer = torch.optim.AdamW(groups, weight_decay=0.05, fused=True)
        skips = way in ("batch", "sample")
        self.depth = StochasticDepth(model, "own", mode=way, seed=seed) if skips else None
        self.clock = process_time if device == "cpu" else perf_counter
        self.seconds = 0.0

    def step(self, images, labels, step, steps):
        from torch.nn.functional import cross_entropy

        factor = min((step + 1) / (steps / 10), (1 + math.cos(math.pi * step / steps)) / 2)
        for group in self.optimizer.param_groups:
            group["lr"] = group["peak"] * factor
        images = self.normalise(images)
        start = self.clock()
        if self.depth:
            self.depth.step(step / steps)
        self.optimizer.zero_grad()
        cross_entropy(self.model(images), labels).backward()
        self.optimizer.step()
        synchronize(images.device)
        if step:  # the first step fills the kernel caches
            self.seconds += self.clock() - start

    def accuracy(self, images, labels):
        import torch
        from torchvision.transforms.functional import center_crop

        batches = self.normalise(center_crop(images, SIZE)).split(BATCH_SIZE)
        with torch.no_grad():
            logits = torch.cat([self.model.eval()(batch) for batch in batches])
        return (logits.argmax(1) == labels).float().mean().item()

    def normalise(self, images):
        import torch
        from torchvision.transforms.functional import normalize

        config = self.model.pretrained_cfg
        images = normalize(images, config["mean"], config["std"])
        return images.contiguous(memory_format=torch.channels_last)


def load_photos(folder, device):
    """The photos as squares. Every fifth training photo is held out for validation."""
    import torch
    from torchvision import datasets, transforms

    shrink = transforms.Compose([transforms.Resize([SIZE + MARGIN] * 2), transforms.ToTensor()])

    def read(split):
        images, labels = zip(*datasets.ImageFolder(folder / split, shrink), strict=True)
        return torch.stack(images).to(device), torch.tensor(labels, device=device)

    images, labels = read("train")
    held_out = torch.arange(len(labels)) % 5 == 0
    return {
        "train": (images[~held_out], labels[~held_out]),
        "validation": (images[held_out], labels[held_out]),
        "test": read("test"),
    }


def augment(images, generator):
    """A random crop of each image, flipped half of the time."""
    import torch

    corners = torch.randint(MARGIN + 1, (len(images), 2), generator=generator).tolist()
    flips = torch.randint(2, (len(images),), generator=generator).tolist()
    crops = (
        image[:, y : y + SIZE, x : x + SIZE] for image, (y, x) in zip(images, corners, strict=True)
    )
    return torch.stack([c.flip(2) if flip else c for c, flip in zip(crops, flips, strict=True)])
