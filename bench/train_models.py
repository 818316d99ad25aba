"""The four models that the executor is measured on, with random weights."""

import torch
import transformers
from torch import nn
from torch.nn import functional as F


class Perceptron(nn.Module):
    def __init__(self):
        super().__init__()
        self.net = nn.Sequential(nn.Linear(784, 500), nn.ReLU(), nn.Linear(500, 10))

    def forward(self, x, target):
        return F.nll_loss(self.net(x).log_softmax(1), target)


class ImageLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, x, target):
        return self.net(pixel_values=x, labels=target).loss


class TextLoss(nn.Module):
    def __init__(self, net):
        super().__init__()
        self.net = net

    def forward(self, ids, mask, target):
        return self.net(input_ids=ids, attention_mask=mask, labels=target).loss


def _tokens():
    """Eight sequences of 128 tokens, the first of them padded."""
    mask = torch.ones(8, 128, dtype=torch.long)
    mask[0, -5:] = 0
    return torch.randint(1000, mask.shape), mask


def _mlp(dropout):
    return Perceptron(), (torch.randn(128, 784), torch.randint(10, (128,)))


def _resnet18(dropout):
    config = transformers.ResNetConfig(
        layer_type="basic", depths=[2] * 4, hidden_sizes=[64, 128, 256, 512], num_labels=1000
    )
    module = ImageLoss(transformers.ResNetForImageClassification(config))
    return module, (torch.randn(16, 3, 224, 224), torch.randint(1000, (16,)))


def _distilbert(dropout):
    ids, mask = _tokens()
    rates = dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    net = transformers.DistilBertForSequenceClassification(transformers.DistilBertConfig(**rates))
    return TextLoss(net), (ids, mask, torch.randint(2, (8,)))


def _gpt2(dropout):
    ids, mask = _tokens()
    rates = dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    config = transformers.GPT2Config(n_layer=6, use_cache=False, **rates)
    return TextLoss(transformers.GPT2LMHeadModel(config)), (ids, mask, ids.clone())


_BUILDERS = {"mlp": _mlp, "resnet18": _resnet18, "distilbert": _distilbert, "gpt2": _gpt2}
NAMES = tuple(_BUILDERS)


def make(name, dropout=0.1):
    """Returns a module in training mode that computes its own loss, and a batch of arguments."""
    if name not in _BUILDERS:
        raise ValueError(f"{name!r} is not one of {NAMES}")
    torch.manual_seed(0)
    module, batch = _BUILDERS[name](dropout)
    return module.train(), batch
