"""Trains under Lightning, and notes the rows of each step: python under_lightning.py FOLDER STRATEGY [CHECKPOINT]"""

import json
import sys
from pathlib import Path

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint

import sparkfeat as sf
from sparkfeat.torch import Loader, TabularMLP


class Model(lightning.LightningModule):
    def __init__(self, fitted, notes):
        super().__init__()
        self.save_hyperparameters(ignore="notes")
        self.network = TabularMLP(fitted, hidden=[4])
        self.notes = notes

    def note(self, stage, batch):
        with Path(self.notes, f"{stage}-{self.global_rank}.jsonl").open("a") as file:
            print(json.dumps([self.current_epoch, batch["row"].tolist()]), file=file)

    def training_step(self, batch):
        self.note("train", batch)
        return self.network.loss(self.network(batch), batch)

    def validation_step(self, batch):
        self.note("validation", batch)

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), 0.1)


def new_loader(folder, **options):
    return Loader(folder / "raw", sf.FittedFeatures.load(folder / "features"), batch_size=4, keep=["row"], **options)


def new_trainer(notes, **options):
    saving = [
        ModelCheckpoint(notes, "{step}", every_n_train_steps=1, save_top_k=-1),
        ModelCheckpoint(notes, "{epoch}", save_top_k=-1),
    ]
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "num_sanity_val_steps": 0}
    return lightning.Trainer(accelerator="cpu", **{"max_epochs": 3, "callbacks": saving} | quiet | options)


if __name__ == "__main__":
    folder, strategy, *checkpoint = Path(sys.argv[1]), *sys.argv[2:]
    notes = folder / ("resumed" if checkpoint else "unbroken")
    notes.mkdir(exist_ok=True)
    train, validation = new_loader(folder, shuffle=True), new_loader(folder)
    trainer = new_trainer(notes, devices=2, strategy=strategy)
    trainer.fit(Model(train.fitted, notes), train, validation, ckpt_path=next(iter(checkpoint), None))
