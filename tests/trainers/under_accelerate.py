"""One rank under Accelerate, which notes the rows of each step: torchrun ... under_accelerate.py FOLDER"""

import json
import sys
from pathlib import Path

import torch
from accelerate import Accelerator
from torch.utils.data import DataLoader

import sparkfeat as sf
from sparkfeat.torch import Loader, TabularMLP


def note(stage, epoch, batch):
    with Path(folder, f"{stage}-{accelerator.process_index}.jsonl").open("a") as file:
        print(json.dumps([epoch, batch["row"].tolist()]), file=file)


def new_loader():
    return Loader(folder / "raw", fitted, batch_size=4, shuffle=True, keep=["row"], cache_dir=folder / "cache")


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    fitted = sf.FittedFeatures.load(folder / "features")
    loader = new_loader()
    in_workers = DataLoader(new_loader(), batch_size=None, num_workers=2)
    spawned = DataLoader(new_loader(), None, num_workers=1, multiprocessing_context="spawn", persistent_workers=True)
    accelerator = Accelerator(cpu=True)
    network = TabularMLP(fitted, hidden=[4])
    model, optimiser, loader = accelerator.prepare(network, torch.optim.SGD(network.parameters(), 0.1), loader)
    accelerator.register_for_checkpointing(loader)
    for epoch in range(3):
        for step, batch in enumerate(loader):
            note("train", epoch, batch)
            optimiser.zero_grad()
            accelerator.backward(network.loss(model(batch), batch))
            optimiser.step()
            if (epoch, step) == (2, 1):
                accelerator.save_state(folder / "state")
        for stage, batches in {"workers": in_workers, "spawned": spawned}.items():
            for batch in batches:
                note(stage, epoch, batch)

    accelerator.wait_for_everyone()
    accelerator.load_state(folder / "state")
    for batch in loader:
        note("resumed", 2, batch)
    try:
        list(accelerator.prepare(DataLoader(new_loader(), batch_size=None)))
    except sf.SparkfeatError as error:
        Path(folder, f"refusal-{accelerator.process_index}").write_text(str(error))
    accelerator.wait_for_everyone()
    accelerator.end_training()
