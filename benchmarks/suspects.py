"""Finding wrong labels: suspects.csv against cleanlab, under injected noise.

cleanlab needs out-of-fold probabilities. For photos it gets those of scikit-learn's tuned logistic
regression on the same features; for small images, those of three more trainings by lowkey.
"""

import tempfile
from pathlib import Path

import numpy as np
import torch
from cleanlab.filter import find_label_issues
from cleanlab.rank import get_label_quality_scores
from sklearn.linear_model import LogisticRegression
from sklearn.model_selection import GridSearchCV, StratifiedKFold, cross_val_predict

import lowkey
from benchmarks.harness import print_table
from lowkey.data.sources import open_source
from lowkey.devices import pick_dtype
from lowkey.runs.folder import Run
from lowkey.training.features import extract_features
from lowkey.training.inputs import Inputs
from lowkey.training.run import stored_config

NOISE = ["symmetric:0.1", "symmetric:0.3", "pair:0.2"]


def from_features(classifier, images, config):
    device = classifier.device
    features = extract_features(
        classifier.model,
        images,
        classifier.mean,
        classifier.std,
        device=device,
        dtype=pick_dtype(config.train.precision, device),
        identity=config.model.name,
    )
    features, labels = classifier.model.head.directions(features.to(device)).cpu(), images.labels
    grid = {"C": [0.3, 1, 3, 10, 30]}
    search = GridSearchCV(LogisticRegression(max_iter=1000), grid, scoring="neg_log_loss")
    best = search.fit(features.numpy(), labels.numpy()).best_estimator_
    return cross_val_predict(best, features.numpy(), labels.numpy(), cv=5, method="predict_proba")


def from_retraining(classifier, images, config):
    pixels, labels = images.take(torch.arange(len(images))).cpu(), images.labels
    probabilities = np.zeros((len(images), len(classifier.classes)))
    for trained, held in StratifiedKFold(3, shuffle=True, random_state=0).split(labels, labels):
        with tempfile.TemporaryDirectory() as scratch:
            data = pixels[trained], labels[trained]
            fold = lowkey.train(data, out=Path(scratch, "run"), device=config.train.device)
            probabilities[held] = fold.predict(pixels[held])
    return probabilities


def quality(listed, wrong):
    hits = wrong[listed].sum()
    return [len(listed), f"{hits / len(listed):.1%}", f"{hits / wrong.sum():.1%}"]


def compare(title, data, out_of_fold, noise, **flags):
    with tempfile.TemporaryDirectory() as scratch:
        classifier = lowkey.train(data, out=Path(scratch, "run"), label_noise=noise, **flags)
        run = Run(classifier.path)
        config = stored_config(run)
        images = Inputs(open_source(data)).splits(config).train
        position = {name: index for index, name in enumerate(images.names)}
        ours = [position[row["path"]] for row in run.suspects]
        probabilities = out_of_fold(classifier, images, config)

    labels, wrong = images.labels.numpy(), (images.labels != images.true_labels).numpy()
    theirs = find_label_issues(labels, probabilities, n_jobs=1).nonzero()[0]
    ranked = get_label_quality_scores(labels, probabilities).argsort()[: len(ours)]
    return [title, noise, *quality(ours, wrong), *quality(theirs, wrong), quality(ranked, wrong)[1]]


def main(options):
    clothing, flags = options.data / "clothing/train", {"device": options.device}
    rows = [compare("Head", clothing, from_features, noise, **flags) for noise in NOISE]
    rows += [
        compare("Dynamics", options.fashion, from_retraining, noise, per_class=300, **flags)
        for noise in NOISE
    ]
    columns = ["Listed", "Precision", "Recall"]
    peer = [f"cleanlab: {column.lower()}" for column in [*columns, "precision, listing as many"]]
    print_table(["", "Noise", *columns, *peer], rows)
