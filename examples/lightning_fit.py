"""Both methods under Lightning, on made-up images: python examples/lightning_fit.py"""

import lightning
import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import lowkey
from lowkey.integrations.lightning import StochasticDepthCallback


class Classifier(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.model = timm.create_model("resnet18", num_classes=3, drop_path_rate=0.2)
        self.criterion = lowkey.OutputDecay(torch.nn.CrossEntropyLoss())

    def training_step(self, batch):
        x, y = batch
        return self.criterion(self.model(x), y)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)


lightning.seed_everything(0)
labels = torch.randint(3, (192,))  # the class is the brightest channel
images = torch.randn(192, 3, 32, 32) + F.one_hot(labels)[:, :, None, None]
loader = DataLoader(TensorDataset(images[:128], labels[:128]), batch_size=32, shuffle=True)

classifier = Classifier()
callback = StochasticDepthCallback("own", mode="sample")
trainer = lightning.Trainer(
    max_epochs=6, devices=1, callbacks=[callback], logger=False, enable_checkpointing=False
)
trainer.fit(classifier, loader)

callback.depth.remove()
with torch.no_grad():
    correct = classifier.model.eval()(images[128:]).argmax(1) == labels[128:]
print(f"accuracy {correct.float().mean():.2f}")
