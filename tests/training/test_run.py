import json
import os
import signal
import threading

import pytest
import safetensors.torch
import torch

import lowkey
from lowkey.config.settings import stored_config
from lowkey.errors import Interrupted, UsageError
from lowkey.runs.folder import Predictions, Run, locked
from lowkey.training import checkpoints
from lowkey.training.learner import Learner
from lowkey.training.run import _validation_likelihood

EVERYTHING = {
    "depth": "half-to-full",
    "label_noise": "symmetric:0.2",
    "augment.mixup": 0.5,
    "loss.level": "epoch-mean",
    "train.select": "best",
    "epochs": 3,
}


def weights(run):
    return (run.path / "model.safetensors").read_bytes()


def without_times(run):
    return [{**row, "seconds": None} for row in run.metrics]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.cuda)])
@pytest.mark.parametrize("model", ["quicknet8", "resnet8"])
def test_it_learns_and_the_summary_describes_predict(train, shapes, model, device):
    run = train(model=model, epochs=8, depth="half-to-fixed", device=device)
    images, labels = shapes["test"]
    probabilities = lowkey.load(run.path, device).predict(images)
    test = run.summary["test"]
    assert test["accuracy"] > 0.9
    assert test["accuracy"] == pytest.approx((probabilities.argmax(1).numpy() == labels).mean())
    nll = -probabilities[range(30), labels].log().mean().item()
    assert test["nll"] == pytest.approx(nll, abs=1e-4)
    assert run.summary["train_images"] == 8 * 135


def test_the_seed_alone_fixes_the_weights(train):
    torch.manual_seed(1)
    before = torch.get_rng_state()
    first = train(**EVERYTHING)
    assert torch.equal(torch.get_rng_state(), before)
    torch.manual_seed(2)
    assert weights(train(**EVERYTHING)) == weights(first) != weights(train(**EVERYTHING, seed=1))


def test_the_test_split_steers_nothing(train, shapes):
    images, labels = shapes["test"]
    other = train(data={**shapes, "test": (255 - images, labels[::-1])}, **EVERYTHING)
    usual = train(**EVERYTHING, **{"train.track_test": True})
    assert weights(other) == weights(usual)
    assert other.summary["temperature"] == usual.summary["temperature"]


def test_the_weights_are_those_of_the_selected_epoch(train):
    run = train(**{**EVERYTHING, "epochs": 6, "label_noise": "symmetric:0.6"})
    scores = [row["val"]["accuracy"] for row in run.metrics]
    selected = run.metrics[run.summary["selected_epoch"] - 1]["val"]
    saved = run.predictions("val")
    assert selected["accuracy"] == max(scores)
    assert saved.logits.abs().mean() == pytest.approx(selected["mean_abs_output"], rel=1e-4)


@pytest.mark.parametrize("model", ["resnet8", "quicknet8"])
@pytest.mark.parametrize(("step", "number"), [(7, signal.SIGINT), (10, signal.SIGTERM)])
def test_an_interrupted_run_resumes_exactly(train, interrupt_at, tmp_path, model, step, number):
    whole = train(model=model, **EVERYTHING)
    interrupt_at(step, number)
    with pytest.raises(Interrupted, match="lowkey resume"):
        train(tmp_path / "cut", model=model, **EVERYTHING)
    with pytest.raises(UsageError, match="has not finished"):
        lowkey.load(tmp_path / "cut")
    resumed = train(tmp_path / "cut", model=model, **EVERYTHING)
    assert weights(resumed) == weights(whole)
    assert without_times(resumed) == without_times(whole)
    assert resumed.suspects == whole.suspects


@pytest.fixture
def cut(train, interrupt_at, tmp_path):
    interrupt_at(7)
    with pytest.raises(Interrupted):
        train(tmp_path / "cut", **{"train.checkpoint_seconds": 0})
    return tmp_path / "cut"


def flip_a_bit(path):
    content = bytearray(path.read_bytes())
    content[len(content) // 2] ^= 1
    path.write_bytes(content)


def test_a_damaged_checkpoint_gives_way_to_the_one_before(train, cut, capsys):
    flip_a_bit(cut / checkpoints.LATEST)
    assert weights(train(cut)) == weights(train())
    assert "is damaged" in capsys.readouterr().err


def test_damage_to_a_checkpoints_directory_is_only_damage(cut):
    (cut / checkpoints.PREVIOUS).unlink()
    whole = (cut / checkpoints.LATEST).read_bytes()
    for position in range(len(whole) - 100, len(whole)):
        content = bytearray(whole)
        content[position] ^= 16
        (cut / checkpoints.LATEST).write_bytes(content)
        try:
            assert checkpoints.load_checkpoint(cut).learner["steps_taken"] == 7
        except UsageError as error:
            assert "are damaged" in str(error)


def test_damaged_checkpoints_are_reported_and_kept(train, cut):
    (cut / checkpoints.LATEST).write_bytes(b"")
    torch.save({"code": os.getcwd}, cut / checkpoints.PREVIOUS)
    with pytest.raises(UsageError, match="are damaged"):
        train(cut)
    assert len(list(cut.glob("*.pt"))) == 2


def test_a_full_disk_leaves_the_last_checkpoint(train, cut, monkeypatch):
    def full(_):
        raise OSError(28, "No space left on device")

    before = (cut / checkpoints.LATEST).read_bytes()
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(os, "fsync", full)
        train(cut, **{"train.checkpoint_seconds": 0})
    assert (cut / checkpoints.LATEST).read_bytes() == before
    assert weights(train(cut)) == weights(train())


def test_changed_data_is_refused(train, cut, shapes):
    images, labels = shapes["train"]
    with pytest.raises(UsageError, match="data has changed"):
        train(cut, data={**shapes, "train": (images, labels[::-1])})


def test_changed_settings_are_refused(train, cut):
    with pytest.raises(UsageError, match=r"began with optimizer\.learning_rate=0\.1"):
        train(cut, **{"optimizer.learning_rate": 0.01})


def test_a_checkpoint_in_another_devices_layout_resumes_exactly(train, cut):
    state = checkpoints.load_checkpoint(cut)
    for moments in state.learner["moments"][0].values():
        moments["momentum_buffer"] = moments["momentum_buffer"].contiguous()
    checkpoints.save_checkpoint(cut, state)
    assert weights(train(cut)) == weights(train())
    assert [path.name for path in cut.glob("*.pt")] == [checkpoints.LATEST]


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_it_trains_where_the_caller_has_gradients_off(train, mode):
    with mode():
        run = train(epochs=1)
    assert weights(run) == weights(train(epochs=1))


def test_one_writer_at_a_time(train, tmp_path):
    with locked(tmp_path), pytest.raises(UsageError, match="Another process"):
        train(tmp_path)


def test_divergence_is_never_a_finished_run(train, tmp_path):
    with pytest.raises(UsageError, match=r"diverged.*learning rate"):
        train(tmp_path, **{"optimizer.learning_rate": 1e20})
    assert not Run(tmp_path).finished


def test_outputs_that_overflow_are_noticed_without_validation(train):
    flags = {"optimizer.learning_rate": 1e20, "data.validation": 0, "batch_size": 150}
    with pytest.raises(UsageError, match="diverged"):
        train(epochs=1, **flags)


def test_running_out_of_memory_names_the_flags(train, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: torch.empty(2**60, dtype=torch.uint8))
    with pytest.raises(UsageError, match="--batch-size"):
        train()


def test_tuning_adopts_one_of_its_trials(train):
    run = train(output_decay="tune")
    trials = {t.summary["output_decay"]: t for t in map(Run, (run.path / "tuning").iterdir())}
    assert sorted(trials) == pytest.approx([0, 0.03, 0.09])
    assert weights(run) == weights(trials[run.summary["output_decay"]])
    assert stored_config(run).loss.output_decay == "tune"


def test_tuning_judges_a_trial_with_its_curve(train):
    run = train(epochs=1)
    torch.manual_seed(0)
    truth = 3 * torch.randn(2000, 10)
    truth -= truth.mean(1, keepdim=True)
    labels = truth.softmax(1).multinomial(1)[:, 0]
    Predictions(truth.sign() * truth**2, labels, []).save(run.path, "val")
    without = _validation_likelihood(run)
    curve = {"temperature": 1.0, "curve": {"gain": 1.0, "exponent": 0.5}}
    (run.path / "summary.json").write_text(json.dumps(run.summary | curve))
    expected = -torch.nn.functional.cross_entropy(truth, labels).item()
    assert without + 0.03 < _validation_likelihood(run) == pytest.approx(expected, abs=0.01)


@pytest.mark.parametrize(("size", "is_float32"), [(2, True), (8, False)])
def test_bfloat16_is_avoided_where_torch_gets_its_gradients_wrong(train, size, is_float32):
    runs = [
        train(image_size=size, device="cpu", **{"train.precision": p})
        for p in ("bfloat16", "float32")
    ]
    assert (weights(runs[0]) == weights(runs[1])) == is_float32


def test_four_images_train_in_a_thread(train, shapes):
    images, labels = shapes["train"]
    runs = []
    thread = threading.Thread(target=lambda: runs.append(train(data=(images[:4], labels[:4]))))
    thread.start()
    thread.join()
    assert runs[0].summary["temperature"] == 1 and runs[0].summary["train_images"] == 8


def test_a_newer_format_and_damaged_weights_are_named(train):
    run = train()
    safetensors.torch.save_file({"other": torch.zeros(1)}, run.path / "model.safetensors")
    with pytest.raises(UsageError, match=r"model\.safetensors is damaged"):
        lowkey.load(run.path)
    (run.path / "summary.json").write_text(json.dumps({"format": 99}))
    with pytest.raises(UsageError, match="format 99"):
        lowkey.load(run.path)
