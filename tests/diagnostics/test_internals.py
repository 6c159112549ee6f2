import numpy as np
import pytest
import torch
from scipy.spatial.distance import pdist
from sklearn.decomposition import PCA
from torch import nn

from lowkey import diagnostics
from lowkey.errors import InapplicableError
from lowkey.models.network import ModelSpec
from lowkey.models.registry import build_model


@pytest.fixture(autouse=True)
def seeded():
    torch.manual_seed(0)


def plain_network():
    return nn.Sequential(
        nn.Conv2d(1, 3, 1), nn.BatchNorm2d(3), nn.ReLU(),
        nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(3, 2),
    )  # fmt: skip


class Tokens(nn.Linear):
    def forward_features(self, images):
        return images.flatten(2)


def test_weight_histograms_match_numpy_and_skip_shortcuts():
    model = build_model(ModelSpec("resnet11-bottleneck", 4))
    histograms = diagnostics.weight_histograms(model, bins=10)
    assert {role: found.layer for role, found in histograms.items()} == {
        "early": "body.0",
        "middle": "body.4.branch.3",
        "last": "body.5.branch.6",
        "classifier": "classifier",
    }
    weights, found = model.classifier.weight.detach().numpy(), histograms["classifier"]
    reach = abs(weights).max()
    assert found.counts.tolist() == np.histogram(weights, 10, (-reach, reach))[0].tolist()
    assert found.std == pytest.approx(weights.std())


def test_outliers_and_frozen_layers_do_not_take_over_the_histograms():
    model = nn.Sequential(*(nn.Conv2d(16, 16, 3) for _ in range(3)), nn.Linear(16, 2))
    model[0].requires_grad_(False)
    model[1].weight.data[0, 0, 0, 0] = -50
    early = diagnostics.weight_histograms(model)["early"]
    assert (early.layer, early.largest, early.counts.sum()) == ("1", 50, 16 * 16 * 9 - 1)
    assert early.edges[-1] < 0.2


def test_a_model_without_convolutions_has_only_its_classifier_even_if_zero():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 2))
    nn.init.zeros_(model[1].weight)
    (role, found), *others = diagnostics.weight_histograms(model).items()
    assert (role, found.layer, found.counts.sum(), others) == ("classifier", "1", 8, [])


def test_active_units_worked_by_hand():
    model = plain_network()
    model[0].weight.data = torch.tensor([1.0, 1.0, -1.0]).view(3, 1, 1, 1)
    model[0].bias.data = torch.tensor([0.0, -2.0, 0.0])
    images = torch.tensor([[[[1.0, 3.0], [0.0, -1.0]]], [[[3.0, 3.0], [0.0, 0.0]]]])
    for layer in (None, model[0]):
        units = diagnostics.active_units(model, images, layer)
        assert (units.counts.tolist(), units.channels) == ([[1.5, 2], [0, 0.5]], 3)


def test_active_units_leave_the_model_as_it_was():
    model = plain_network()
    model[0].eval()
    diagnostics.active_units(model, torch.randn(2, 1, 4, 4))
    assert model.training and model[1].training and not model[0].training
    assert model[1].num_batches_tracked == 0
    assert not model[3]._forward_pre_hooks


@pytest.mark.parametrize(
    ("model", "reason"),
    [
        (Tokens(2, 2), "convolutional feature map"),
        (nn.Sequential(nn.AdaptiveAvgPool2d(1)), "rectifier"),
        (nn.Flatten(), "`layer`"),
    ],
)
def test_active_units_say_why_they_do_not_apply(model, reason):
    with pytest.raises(InapplicableError, match=reason):
        diagnostics.active_units(model, 5 * torch.randn(2, 3, 4, 4))


@pytest.mark.parametrize("classes", [2, 10])
def test_two_unit_features_are_recovered_from_the_logits(classes):
    classifier, features = nn.Linear(2, classes), torch.randn(30, 2)
    recovered = diagnostics.classifier_features(classifier, classifier(features))
    torch.testing.assert_close(recovered, features, atol=1e-4, rtol=0)


def test_wide_features_keep_the_distances_that_the_classifier_sees():
    classifier, features = nn.Linear(16, 4), torch.randn(30, 16)
    rows = np.linalg.qr(classifier.weight.detach().numpy().T)[0]
    recovered = diagnostics.classifier_features(classifier, classifier(features))
    np.testing.assert_allclose(pdist(recovered), pdist(features.numpy() @ rows), atol=1e-4)


def test_opposite_rows_read_one_direction():
    classifier = nn.Linear(8, 2)
    classifier.weight.data[1] = -classifier.weight.data[0]
    assert diagnostics.classifier_features(classifier, classifier(torch.randn(5, 8))).shape == (
        5,
        1,
    )


def test_spread_and_distance_worked_by_hand():
    points = torch.tensor([[-1.0, 0], [1, 0], [3, 3], [3, 5]])
    plane = diagnostics.feature_plane(points, torch.tensor([7, 7, 2, 2]))
    assert (plane.points.tolist(), plane.within, plane.between) == (points.tolist(), 1, 5)


def test_the_projection_matches_scikit_learn():
    features = torch.randn(40, 6) * torch.arange(1, 7) + 3
    plane = diagnostics.feature_plane(features, torch.arange(40) % 3)
    expected = PCA(2).fit_transform(features.numpy())
    np.testing.assert_allclose(plane.points.abs(), abs(expected), atol=1e-3)
