"""Trains from a `ferrow.Loader` on two ranks, and saves the ids of each rank's epochs."""

import json
import sys
from collections import defaultdict
from pathlib import Path

import torch

import ferrow

rows = ferrow.cached([(torch.full([2], float(id)), id) for id in range(24)], "rows", version=1)
# Before the ranks have met.
loader = ferrow.Loader(rows, 3, shuffle=True, num_workers=1)
seen = defaultdict(list)


def with_lightning():
    import lightning
    from lightning.pytorch.callbacks import ModelCheckpoint

    class Model(lightning.LightningModule):
        def __init__(self, run):
            super().__init__()
            self.run, self.layer = run, torch.nn.Linear(2, 1)

        def training_step(self, batch):
            seen[f"{self.run} {self.current_epoch}"] += batch[1].tolist()
            return self.layer(batch[0]).mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.01)

    for run, start in [("whole", None), ("resumed", "step=6.ckpt")]:
        saving = ModelCheckpoint(".", "{step}", every_n_train_steps=6, save_top_k=-1)
        options = {"logger": False, "enable_progress_bar": False, "callbacks": saving}
        trainer = lightning.Trainer(accelerator="cpu", devices=2, max_epochs=3, **options)
        trainer.fit(Model(run), loader, ckpt_path=start)
    return trainer.global_rank


def with_accelerate():
    import accelerate

    accelerator = accelerate.Accelerator(cpu=True)
    model, batches = accelerator.prepare(torch.nn.Linear(2, 1), loader)
    accelerator.register_for_checkpointing(batches)
    for run, first in [("whole", 0), ("resumed", 1)]:
        for epoch in range(first, 3):
            for step, (inputs, ids) in enumerate(batches, 1):
                seen[f"{run} {epoch}"] += ids.tolist()
                accelerator.backward(model(inputs).mean())
                if (run, epoch, step) == ("whole", 1, 2):
                    accelerator.save_state("state")
        accelerator.wait_for_everyone()
        accelerator.load_state("state")
    return accelerator.process_index


rank = {"lightning": with_lightning, "accelerate": with_accelerate}[sys.argv[1]]()
Path(f"seen-{rank}.json").write_text(json.dumps(seen))
torch.distributed.barrier()
