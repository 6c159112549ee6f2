"""Both methods under the Trainer, on made-up images: python examples/hugging_face_trainer.py"""

import tempfile

import torch
import torch.nn.functional as F
from transformers import Dinov2Config, Dinov2ForImageClassification, Trainer, TrainingArguments

from lowkey.integrations.transformers import StochasticDepthCallback, output_decay_loss

torch.manual_seed(0)
labels = torch.randint(3, (192,))  # the class is the brightest channel
images = torch.randn(192, 3, 32, 32) + F.one_hot(labels)[:, :, None, None]
rows = [{"pixel_values": x, "labels": y} for x, y in zip(images, labels, strict=True)]

config = Dinov2Config(
    image_size=32, hidden_size=48, num_hidden_layers=4, num_labels=3, drop_path_rate=0.2
)
with tempfile.TemporaryDirectory() as folder:
    trainer = Trainer(
        Dinov2ForImageClassification(config),
        TrainingArguments(folder, num_train_epochs=3, learning_rate=1e-3, report_to="none"),
        train_dataset=rows[:128],
        callbacks=[StochasticDepthCallback("own", mode="sample")],
        compute_loss_func=output_decay_loss(),
    )
    trainer.train()
    result = trainer.predict(rows[128:])
print(f"accuracy {(result.predictions.argmax(1) == result.label_ids).mean():.2f}")
