"""Both methods in a plain PyTorch loop, on made-up images: python examples/plain_loop.py"""

import timm
import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, TensorDataset

import lowkey

torch.manual_seed(0)
labels = torch.randint(3, (192,))  # the class is the brightest channel
images = torch.randn(192, 3, 32, 32) + F.one_hot(labels)[:, :, None, None]
loader = DataLoader(TensorDataset(images[:128], labels[:128]), batch_size=32, shuffle=True)

model = timm.create_model("resnet18", num_classes=3, drop_path_rate=0.2)
optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9, weight_decay=5e-4)
depth = lowkey.StochasticDepth(model, "own", mode="sample")

epochs = 6
for epoch in range(epochs):
    for x, y in loader:
        depth.step(epoch / max(1, epochs - 1))
        logits = model(x)
        loss = F.cross_entropy(logits, y) + lowkey.output_decay(logits)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
    share = sum(depth.shares_run) / len(depth.shares_run)
    print(f"epoch {epoch + 1}: loss {loss.item():.3f}, the branches ran on {share:.0%} of a batch")

depth.remove()
with torch.no_grad():
    correct = model.eval()(images[128:]).argmax(1) == labels[128:]
print(f"accuracy {correct.float().mean():.2f}")
