"""Fine-tunes Xenova/all-MiniLM-L6-v2 to tell good news from bad.

    python examples/fine_tune_minilm.py [minilm.onnx]

It downloads 90 MB, and needs huggingface_hub, tokenizers and onnxruntime. A rise is good news for
profits and bad news for losses, so no word gives the answer, and the encoder has to learn it.
"""

import itertools
import sys

import numpy as np
import onnx
import onnxruntime
from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from allocator import training

REPOSITORY, WIDTH = "Xenova/all-MiniLM-L6-v2", 384
EPOCHS, BATCH_SIZE, LEARNING_RATE = 6, 16, 1e-4
#: Cosines lie too close together to be scores as they are.
SHARPNESS = 20

#: What one wants more of, and what less of. No held-out subject is trained on.
TRAINING = (
    ["Profits", "Wages", "Sales", "Harvests", "Exam scores", "Donations", "Survival rates", "Jobs"],
    ["Losses", "Crimes", "Accidents", "Debts", "Infections", "Complaints", "Delays", "Layoffs"],
)
HELD_OUT = (
    ["Earnings", "Salaries", "Exports", "Graduations", "Savings"],
    ["Burglaries", "Injuries", "Outages", "Defects", "Bankruptcies"],
)
CHANGES = (
    ["rose last year", "have doubled", "are growing quickly", "reached a record high"],
    ["fell last year", "have halved", "are shrinking quickly", "reached a record low"],
)
#: Averages the tokens, as the model's authors do, and compares that with a vector for each class.
HEAD = """
<ir_version: 6, opset_import: ["": 11]>
head (float[batch_size, sequence_length, 384] last_hidden_state) => (
    float[batch_size, 2] scores, float[batch_size, 384] embedding
) {
    head_mask = Cast <to = 1> (attention_mask)
    head_row = Unsqueeze <axes = [1]> (head_mask)
    head_product = MatMul (head_row, last_hidden_state)
    head_sum = Squeeze <axes = [1]> (head_product)
    head_squares = Mul (head_sum, head_sum)
    head_square = ReduceSum <axes = [1]> (head_squares)
    head_length = Sqrt (head_square)
    embedding = Div (head_sum, head_length)
    scores = Gemm <transB = 1> (embedding, classes, class_bias)
}
"""


def with_head(path):
    model, head = onnx.load(path), onnx.parser.parse_model(HEAD).graph
    model.graph.node.extend(head.node)
    del model.graph.output[:]
    model.graph.output.extend(head.output)
    for name, shape in ("classes", (2, WIDTH)), ("class_bias", (2,)):
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.zeros(shape, "f4"), name))
    return model


def encode(tokenizer, subjects):
    is_good = {
        f"{subject} {change}.": is_harmful == is_fall
        for is_harmful, is_fall in itertools.product((False, True), repeat=2)
        for subject, change in itertools.product(subjects[is_harmful], CHANGES[is_fall])
    }
    encoded = tokenizer.encode_batch(list(is_good))
    return {
        "input_ids": np.array([each.ids for each in encoded]),
        "attention_mask": np.array([each.attention_mask for each in encoded]),
        "token_type_ids": np.array([each.type_ids for each in encoded]),
        "target": np.array(list(is_good.values()), np.int64),
    }


def report(title, trainer, feeds):
    outputs = trainer.evaluate(feeds)
    accuracy = np.mean(outputs["scores"].argmax(1) == feeds["target"])
    print(f"{title}: held-out loss {outputs['loss']:.3f}, accuracy {accuracy:.1%}")


def main(path="minilm.onnx"):
    tokenizer = Tokenizer.from_file(hf_hub_download(REPOSITORY, "tokenizer.json"))
    tokenizer.enable_padding()  # to the longest sentence
    rows, held_out = encode(tokenizer, TRAINING), encode(tokenizer, HELD_OUT)
    model = with_head(hf_hub_download(REPOSITORY, "onnx/model.onnx"))
    trainer = training.Trainer(
        model, training.AdamW(LEARNING_RATE), loss="cross_entropy", frozen="class*", clip_norm=1
    )
    print(trainer.explain({name: x[:BATCH_SIZE] for name, x in rows.items()}))

    # The head picks the nearer mean embedding. It is frozen, so any gain is the encoder's.
    embeddings = trainer.evaluate(rows)["embedding"]
    means = np.stack([embeddings[rows["target"] == label].mean(0) for label in (0, 1)])
    bias = -(means**2).sum(1) / 2
    trainer.set_parameters({"classes": SHARPNESS * means, "class_bias": SHARPNESS * bias})
    report("as downloaded", trainer, held_out)

    random = np.random.default_rng(0)
    for epoch in range(EPOCHS):
        for batch in random.permutation(len(embeddings)).reshape(-1, BATCH_SIZE):
            trainer.step({name: x[batch] for name, x in rows.items()})
        report(f"epoch {epoch + 1}", trainer, held_out)
    trainer.save(path)

    del held_out["target"]
    (scores,) = onnxruntime.InferenceSession(path).run(["scores"], held_out)
    difference = np.abs(scores - trainer.evaluate(held_out)["scores"]).max()
    print(f"{path} in ONNX Runtime: scores differ by at most {difference:.1e}")


if __name__ == "__main__":
    main(*sys.argv[1:])
