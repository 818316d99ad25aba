"""Fine-tunes DistilBERT with transformers.Trainer. One line makes it train from a plan.

    python examples/fine_tune_distilbert.py OUTPUT_FOLDER [--data reviews.csv] [--resume]

The file has the columns `text` and `label`. Without one, it learns from sentences made up here.
"""

import argparse
import csv
import itertools
import random
from pathlib import Path

import transformers

from allocator import training

THINGS = ["film", "meal", "hotel room", "concert", "book that you lent me", "service"]
VERDICTS = {
    "negative": ["awful", "dull", "a waste of money", "far worse than I had feared", "a mess"],
    "positive": ["superb", "lovely", "worth every penny", "even better than I had hoped", "a joy"],
}


def read_examples(path):
    if path is not None:
        with path.open(newline="") as file:
            return [(row["text"], row["label"]) for row in csv.DictReader(file)]
    return [
        (f"The {thing} was {verdict}.", label)
        for label, verdicts in VERDICTS.items()
        for thing, verdict in itertools.product(THINGS, verdicts)
    ]


def accuracy(prediction):
    return {"accuracy": (prediction.predictions.argmax(-1) == prediction.label_ids).mean()}


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("output", type=Path)
    parser.add_argument("--model", default="distilbert/distilbert-base-uncased")
    parser.add_argument("--data", type=Path)
    parser.add_argument("--epochs", type=int, default=4)
    parser.add_argument("--resume", action="store_true", help="go on from the latest checkpoint")
    options = parser.parse_args()

    transformers.set_seed(0)
    examples = read_examples(options.data)
    random.shuffle(examples)
    labels = sorted({label for _, label in examples})
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    rows = [
        {**tokenizer(text, truncation=True), "labels": labels.index(label)}
        for text, label in examples
    ]
    model = transformers.AutoModelForSequenceClassification.from_pretrained(
        options.model, id2label=dict(enumerate(labels))
    )

    model = training.PlannedModule(model)

    settings = transformers.TrainingArguments(
        options.output,
        num_train_epochs=options.epochs,
        save_strategy="epoch",
        save_total_limit=1,
        dataloader_pin_memory=False,
    )
    trainer = transformers.Trainer(
        model,
        settings,
        train_dataset=rows[len(rows) // 5 :],
        eval_dataset=rows[: len(rows) // 5],
        processing_class=tokenizer,  # pads each batch to its longest sequence
        compute_metrics=accuracy,
    )
    trainer.train(resume_from_checkpoint=options.resume)
    print(f"accuracy {trainer.evaluate()['eval_accuracy']:.2f}")
    trainer.save_model()

    report = training.report(model)
    print(f"{report.planned_steps} planned steps, {report.fallback_steps} in PyTorch")


if __name__ == "__main__":
    main()
