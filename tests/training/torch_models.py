"""Small models of each family that the executor must train, with batches of any size.

`make(name)` returns a module in training mode, and `batch(name, size, length)` the keyword
arguments of one call. `loss_of(result)` finds the loss in what it returns.
"""

import torch
import transformers
from markers import full_except
from torch import nn
from torch.nn import functional as F

NAMES = ("mlp", "resnet", "distilbert", "gpt2", "bert", "vit", "llama")
VOCABULARY, POSITIONS, CLASSES, FEATURES, PIXELS = 50, 32, 3, 12, 16


def cases(quick):
    """Every model as a test's parameter. Only the `quick` ones run in `make test`."""
    return full_except(NAMES, *quick)


class Perceptron(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        layers = nn.Linear(FEATURES, 20), nn.ReLU(), nn.Dropout(dropout), nn.Linear(20, CLASSES)
        self.net = nn.Sequential(*layers)

    def forward(self, x, target):
        return F.nll_loss(self.net(x).log_softmax(1), target)


def make(name, dropout=0.0, **config):
    """`config` overrides the Hugging Face configuration, as in `hidden_act="gelu"` for ResNet."""
    torch.manual_seed(0)
    if name == "mlp":
        return Perceptron(dropout).train()
    text = {"vocab_size": VOCABULARY, "max_position_embeddings": POSITIONS}
    layers = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4}
    encoder = layers | {"intermediate_size": 24, "num_labels": CLASSES}
    encoder |= dict.fromkeys(("hidden_dropout_prob", "attention_probs_dropout_prob"), dropout)
    if name == "resnet":
        kind = transformers.ResNetForImageClassification
        options = {"layer_type": "basic", "depths": [1, 1], "hidden_sizes": [8, 16]}
        options |= {"embedding_size": 8, "num_labels": CLASSES}
    elif name == "distilbert":
        kind = transformers.DistilBertForSequenceClassification
        options = text | layers | {"hidden_dim": 24, "num_labels": CLASSES}
        options |= dict.fromkeys(("dropout", "attention_dropout", "seq_classif_dropout"), dropout)
    elif name == "gpt2":
        kind = transformers.GPT2LMHeadModel
        options = text | layers | {"bos_token_id": 1, "eos_token_id": 2}
        options |= dict.fromkeys(("resid_pdrop", "embd_pdrop", "attn_pdrop"), dropout)
    elif name == "bert":
        kind, options = transformers.BertForMaskedLM, text | encoder
    elif name == "vit":
        kind = transformers.ViTForImageClassification
        options = encoder | {"image_size": PIXELS, "patch_size": 8}
    elif name == "llama":
        kind = transformers.LlamaForCausalLM
        options = text | layers | {"intermediate_size": 24, "num_key_value_heads": 2}
        options |= {"attention_dropout": dropout}
    else:
        raise ValueError(f"{name!r} is not one of {NAMES}")
    return kind(kind.config_class(**options | config)).train()


def batch(name, size=3, length=7, seed=0):
    """In text, the first sequence ends in padding, whose labels are -100."""
    random = {"generator": torch.Generator().manual_seed(seed)}
    classes = torch.randint(CLASSES, (size,), **random)
    if name == "mlp":
        return {"x": torch.randn(size, FEATURES, **random), "target": classes}
    if name in ("resnet", "vit"):
        return {"pixel_values": torch.randn(size, 3, PIXELS, PIXELS, **random), "labels": classes}
    mask = torch.ones(size, length, dtype=torch.long)
    mask[0, max(2, length - 2) :] = 0
    ids = torch.randint(1, VOCABULARY, (size, length), **random) * mask
    labels = classes if name == "distilbert" else ids.masked_fill(mask == 0, -100)
    return {"input_ids": ids, "attention_mask": mask, "labels": labels}


def loss_of(result):
    return result if isinstance(result, torch.Tensor) else result["loss"]
