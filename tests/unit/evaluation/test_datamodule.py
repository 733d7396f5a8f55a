import pytorch_lightning as pl
import torch

from relood.evaluation.datamodule import EvaluationDataModule
from tests.helpers.evaluation import get_image_sets


class IndexPredictor(pl.LightningModule):
    def predict_step(self, batch):
        return batch.indices


def test_datamodule_serves_each_image_once(color_dataset):
    datamodule = EvaluationDataModule(**get_image_sets(color_dataset), size=32, batch_size=7)
    trainer = pl.Trainer(accelerator="cpu", logger=False, enable_progress_bar=False, use_distributed_sampler=False)
    assert torch.cat(trainer.predict(IndexPredictor(), datamodule)).tolist() == list(range(60))
