import copy

import pytest
import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset

from lowkey.decay import OutputDecay
from lowkey.depth import Residual

pytestmark = pytest.mark.slow
close = torch.testing.assert_close

X = torch.randn(32, 8, generator=torch.Generator().manual_seed(0))
LOADER = DataLoader(TensorDataset(X, X[:, :3].argmax(1)), batch_size=8)


@pytest.fixture
def fit(tmp_path):
    """Trains a new module, and returns it with its callback and trainer."""
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    from lowkey.integrations.lightning import StochasticDepthCallback

    class Module(lightning.LightningModule):
        def __init__(self, callback):
            super().__init__()
            blocks = (Residual(nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))) for _ in range(4))
            self.model = nn.Sequential(*blocks, nn.Linear(8, 3))
            self.criterion = OutputDecay(nn.CrossEntropyLoss())
            self.callback, self.history = callback, []

        def training_step(self, batch):
            depth = self.callback.depth
            weights = [block.branch[0].weight.clone() for block in self.model[:4]]
            self.history.append((depth.progress, depth.alive, weights))
            return self.criterion(self.model(batch[0]), batch[1])

        def test_step(self, batch):
            self.log("loss", self.criterion(self.model(batch[0]), batch[1]))

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.02, 0.9, weight_decay=0.01, fused=True)

        def optimizer_zero_grad(self, epoch, batch_idx, optimizer):
            optimizer.zero_grad(set_to_none=False)

    def fit(seed=0, resume=None, train=True, before=(), after=(), saving=None, **options):
        torch.manual_seed(seed)
        callback = StochasticDepthCallback("half-to-fixed")
        module = Module(callback)
        saver = ModelCheckpoint(tmp_path / str(seed), "{epoch}", save_top_k=-1, **saving or {})
        trainer = lightning.Trainer(
            accelerator="cpu", callbacks=[*before, callback, *after, saver], logger=False, **options
        )
        if train:
            trainer.fit(module, LOADER, ckpt_path=resume and tmp_path / resume)
        return module, callback, trainer

    return fit


@pytest.mark.parametrize("limit", [{"max_epochs": 3}, {"max_steps": 12}])
def test_a_fit_follows_the_schedule_and_dead_blocks_stay(fit, limit):
    progress, alive, weights = zip(*fit(**limit)[0].history, strict=True)
    assert progress == pytest.approx([step / 11 for step in range(12)])
    for step in range(11):
        assert list(map(torch.equal, *weights[step : step + 2])) == [not a for a in alive[step]]


@pytest.mark.parametrize("accumulate", [1, 2])
def test_resuming_is_exact(fit, accumulate):
    options = {"max_epochs": 3, "accumulate_grad_batches": accumulate}
    whole = fit(**options)[0]
    resumed = fit(seed=1, resume="0/epoch=0.ckpt", **options)[0]
    assert len(resumed.history) == 8
    close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)


def test_a_finished_fit_can_be_extended(fit):
    fit(max_epochs=2)
    longer = fit(seed=1, resume="0/epoch=1.ckpt", max_epochs=4)[0]
    assert [entry[0] for entry in longer.history] == pytest.approx([n / 15 for n in range(8, 16)])


def test_a_checkpoint_is_tested_with_its_scale(fit, tmp_path):
    module, callback, _ = fit(max_epochs=2)
    callback.depth.remove()
    expected = module.criterion(module.model.eval()(X), LOADER.dataset.tensors[1]).item()
    fresh, _, trainer = fit(seed=1, train=False)
    (result,) = trainer.test(fresh, LOADER, ckpt_path=tmp_path / "0/epoch=1.ckpt")
    assert result["loss"] == pytest.approx(expected, rel=1e-5)


@pytest.mark.parametrize("weights_only", [False, True])
def test_a_checkpoint_loads_without_the_callback(fit, tmp_path, weights_only):
    module = fit(max_epochs=2, saving={"save_weights_only": weights_only})[0]
    loaded = type(module).load_from_checkpoint(tmp_path / "0/epoch=1.ckpt", callback=None)
    close(loaded.model.eval()(X), module.model.eval()(X))


def test_weights_are_averaged_whichever_callback_comes_first(fit, tmp_path):
    from lightning.pytorch.callbacks import EMAWeightAveraging

    first = fit(max_epochs=3, before=[EMAWeightAveraging(decay=0.5)])[0]
    loaded = type(first).load_from_checkpoint(tmp_path / "0/epoch=2.ckpt", callback=None)
    close(loaded.model.eval()(X), first.model.eval()(X))
    for place in ("before", "after"):
        averaging = {place: [EMAWeightAveraging(decay=0.5)]}
        resumed = fit(seed=1, resume="0/epoch=0.ckpt", max_epochs=3, **averaging)[0]
        close(resumed.state_dict(), first.state_dict(), rtol=0, atol=0)


def test_a_teacher_is_never_taken_for_part_of_the_network(fit):
    module, callback, trainer = fit(train=False, max_epochs=1)
    module.teacher = copy.deepcopy(module.model).eval()
    expected = module.teacher(X)
    with pytest.raises(ValueError, match="submodule='model'"):
        trainer.fit(module, LOADER)
    callback.submodule = "model"
    trainer.fit(module, LOADER)
    assert callback.depth.death_rates == [0.125, 0.25, 0.375, 0.5]
    close(module.teacher(X), expected, rtol=0, atol=0)


def test_an_endless_fit_is_refused(fit):
    with pytest.raises(ValueError, match="max_epochs or max_steps"):
        fit(max_epochs=-1)
