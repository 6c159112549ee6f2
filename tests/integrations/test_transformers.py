import pytest
import torch
import torch.nn.functional as F

from lowkey.decay import output_decay

pytestmark = pytest.mark.slow
close = torch.testing.assert_close

IMAGES = torch.randn(16, 3, 16, 16, generator=torch.Generator().manual_seed(0))
LABELS = torch.arange(16) % 3


def make_model(family, seed=0):
    import transformers as hf

    torch.manual_seed(seed)
    if family == "resnet":
        config = hf.ResNetConfig(embedding_size=8, hidden_sizes=[8], depths=[4], num_labels=3)
        return hf.ResNetForImageClassification(config)
    if family == "convnext":
        config = hf.ConvNextConfig(
            num_stages=1, hidden_sizes=[8], depths=[4], num_labels=3, layer_scale_init_value=1.0
        )
        return hf.ConvNextForImageClassification(config)
    sizes = {"hidden_size": 24, "intermediate_size": 24, "num_hidden_layers": 4}
    return hf.ViTForImageClassification(
        hf.ViTConfig(image_size=16, patch_size=8, num_labels=3, **sizes)
    )


def make_trainer(model, folder, schedule="half-to-fixed", labels=LABELS, **options):
    from transformers import Trainer, TrainingArguments

    from lowkey.integrations.transformers import StochasticDepthCallback, output_decay_loss

    defaults = {"max_steps": 6, "save_steps": 3, "per_device_train_batch_size": 4}
    arguments = TrainingArguments(
        folder, learning_rate=0.01, use_cpu=True, report_to="none", **{**defaults, **options}
    )
    rows = [{"pixel_values": x, "labels": y} for x, y in zip(IMAGES, labels, strict=True)]
    callbacks = [StochasticDepthCallback(schedule)]
    return Trainer(
        model,
        arguments,
        train_dataset=rows,
        callbacks=callbacks,
        compute_loss_func=output_decay_loss(beta=1.0),
    )


@pytest.mark.parametrize(
    ("family", "options"),
    [
        ("resnet", {}),
        ("convnext", {}),
        ("vit", {"gradient_checkpointing": True, "gradient_accumulation_steps": 2}),
    ],
)
def test_a_fit_resumes_exactly_and_saves_a_plain_model(tmp_path, family, options):
    whole, resumed = make_model(family), make_model(family, seed=1)
    make_trainer(whole, tmp_path / "whole", **options).train()
    trainer = make_trainer(resumed, tmp_path / "resumed", **options)
    trainer.train(resume_from_checkpoint=str(tmp_path / "whole/checkpoint-3"))
    close(resumed.state_dict(), whole.state_dict(), rtol=0, atol=0)

    trainer.save_model(tmp_path / "final")
    loaded, report = type(whole).from_pretrained(tmp_path / "final", output_loading_info=True)
    assert not report["unexpected_keys"] and not report["missing_keys"]
    close(loaded(IMAGES).logits, whole.eval()(IMAGES).logits)


@pytest.mark.parametrize("family", ["resnet", "vit", "convnext"])
def test_a_checkpoint_from_before_the_end_loads_as_it_was(tmp_path, family):
    from transformers import TrainerCallback

    expected = {}

    class Record(TrainerCallback):
        def on_save(self, args, state, control, model, **kwargs):
            expected[state.global_step] = model.eval()(IMAGES).logits

    model = make_model(family)
    trainer = make_trainer(model, tmp_path)
    trainer.add_callback(Record())
    trainer.train()
    for step in (3, 6):
        folder = tmp_path / f"checkpoint-{step}"
        loaded, report = type(model).from_pretrained(folder, output_loading_info=True)
        assert not report["unexpected_keys"] and not report["missing_keys"]
        close(loaded(IMAGES).logits, expected[step])


@pytest.mark.parametrize("average", [True, False])
def test_the_loss_does_not_grow_with_the_gpus_of_data_parallel(tmp_path, average):
    model, losses = make_model("vit").eval(), []
    trainer = make_trainer(model, tmp_path, "fixed:0", average_tokens_across_devices=average)
    for gpus in (1, 4):
        trainer.args._n_gpu = gpus
        batch = {"pixel_values": IMAGES, "labels": LABELS}
        _, count = trainer.get_batch_samples(iter([batch]), 1, torch.device("cpu"))
        losses.append(trainer.compute_loss(model, batch, num_items_in_batch=count))
    close(*losses)


def test_the_schedule_spans_the_fit_and_a_dead_block_stays(tmp_path):
    seen = []

    def schedule(position, progress):
        seen.append(progress)
        return float(position == 1)

    model, start = make_model("vit"), make_model("vit").state_dict()
    trainer = make_trainer(model, tmp_path, schedule, weight_decay=0.1)
    calls = []
    blocks = [m for m in model.modules() if type(m).__name__ == "ViTLayer"]
    for index, block in enumerate(blocks):
        block.layernorm_before.register_forward_hook(lambda *_, index=index: calls.append(index))
    seen.clear()
    trainer.train()
    assert sorted(set(seen)) == pytest.approx([0, 0.2, 0.4, 0.6, 0.8, 1])
    assert calls == [0, 1, 2] * 6
    weights = {k: v for k, v in model.state_dict().items() if "layernorm_before.weight" in k}
    assert [torch.equal(v, start[k]) for k, v in weights.items()] == [False, False, False, True]


@pytest.mark.parametrize("labels", [LABELS, F.one_hot(LABELS) * 0.7 + 0.1])
@pytest.mark.parametrize("accumulate", [1, 4])
def test_the_loss_is_the_mean_over_an_update(tmp_path, labels, accumulate):
    model = make_model("vit")
    logits = model(IMAGES).logits
    expected = F.cross_entropy(logits, labels) + output_decay(logits, 1.0)
    batch = {"per_device_train_batch_size": 16 // accumulate}
    trainer = make_trainer(
        model,
        tmp_path,
        "fixed:0",
        labels,
        max_steps=1,
        gradient_accumulation_steps=accumulate,
        **batch,
    )
    assert trainer.train().training_loss == pytest.approx(expected.item(), rel=1e-5)


def test_the_loss_leaves_ignored_tokens_out():
    from lowkey.integrations.transformers import output_decay_loss

    logits, labels = torch.randn(1, 3, 20), torch.tensor([[4, 7, -100]])
    expected = F.cross_entropy(logits[0, :2], labels[0, :2]) + output_decay(logits[0, :2])
    close(output_decay_loss()({"logits": logits}, labels), expected)
