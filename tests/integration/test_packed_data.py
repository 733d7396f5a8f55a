"""Every command gives the same results on packed data as on class directories."""

import csv
import subprocess
import sys
from contextlib import chdir
from pathlib import Path

import numpy as np
import pytest
import pytorch_lightning as pl
import torch

import relood
from relood.evaluation.results import Results
from relood.models.relation import HeadShape
from relood.training import PairDataModule, PairModule
from relood.training.datamodules import splits
from tests.helpers.packed_data import ImageDataset, pack_directory, write_tar


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture(params=["webdataset", "parquet", "dataset", "paths"])
def convert(request, color_dataset, tmp_path):
    def convert_set(name):
        if request.param == "dataset":
            return ImageDataset(color_dataset / name)
        if request.param == "paths":
            files = sorted((color_dataset / name).glob("*/*"), reverse=True)
            return files, [file.parent.name for file in files]
        return pack_directory(color_dataset / name, tmp_path / name, request.param)

    return convert_set


def load_weights(run):
    return torch.load(Path(run, "last.ckpt"))["state_dict"]


def run_commands(model, support, test):
    """Return the numbers that the commands compute, and the thumbnail count of the review page."""
    results = relood.evaluate(model, support=support, test=test, detector=["knn", "odin"], out="results")
    adapted = relood.fit(support, model=model, unlabelled=test)
    calibrated = relood.calibrate(relood.fit(support, model=model), test)
    predictions = relood.score(calibrated, test, html="page.html", support=support)
    embeddings = relood.embed(test, model=model)
    values = [
        *(mean.auroc for mean in results.means),
        relood.r2(model, test, pairs=60)[0].r2,
        *sorted(prediction.score for prediction in predictions),
        len(adapted.classes),
        len(relood.audit(test, model, html="audit.html")),
        embeddings["features"][embeddings["labels"] == "dog"].sum(),
    ]
    return values, Path("page.html").read_text().count("data:image/jpeg")


@pytest.fixture(scope="module")
def directory_outputs(color_dataset, make_tiny_model, tmp_path_factory):
    with chdir(tmp_path_factory.mktemp("directories")):
        return run_commands(make_tiny_model(), color_dataset / "support", color_dataset / "test")


@pytest.fixture(scope="module")
def constant_schedule_overrides(fast_training_overrides):
    return fast_training_overrides | {"model.optimizer.schedule": "constant"}


@pytest.fixture(scope="module")
def directory_weights(constant_schedule_overrides, tmp_path_factory):
    """The weights of an uninterrupted run on class directories."""
    run_directory = tmp_path_factory.mktemp("run")
    relood.train("demo", run_directory, overrides=constant_schedule_overrides)
    return load_weights(run_directory)


def test_commands_match_class_directories(convert, directory_outputs, make_tiny_model):
    expected_values, expected_thumbnail_count = directory_outputs
    values, thumbnail_count = run_commands(make_tiny_model(), convert("support"), convert("test"))
    assert values == pytest.approx(expected_values, rel=1e-3, abs=1e-3)
    assert thumbnail_count == expected_thumbnail_count > 0


def test_report_finds_members_of_suite_in_moved_project(color_dataset, make_tiny_model, tmp_path, monkeypatch):
    for name in ("support", "test"):
        pack_directory(color_dataset / name, tmp_path / "project" / name, "directories")
    monkeypatch.chdir(tmp_path / "project")
    Path("suite.yaml").write_text("tasks: [{support: support, test: test/all.tar}]")
    relood.evaluate(make_tiny_model(), "suite.yaml", out="../results")
    monkeypatch.chdir(Path(tmp_path / "project").rename(tmp_path / "moved"))
    Path("../results").rename("../stored")
    Path("../project").symlink_to("moved")
    assert Results.load("../stored").images[0].endswith("/test/all.tar#root/ant/0.png")
    relood.report("../stored", "page.html")
    page = Path("page.html").read_text()
    assert "data:image/jpeg" in page
    assert 'class="missing"' not in page


def test_train_resumes_from_tar_of_same_directories(
    color_dataset, constant_schedule_overrides, directory_weights, tmp_path
):
    shard = pack_directory(color_dataset / "train", tmp_path / "packed", "nested")
    relood.train("demo", "run", overrides=constant_schedule_overrides | {"trainer.max_steps": 2})
    relood.train("demo", "run", overrides=constant_schedule_overrides | {"data.root": shard, "data.workers": 1})
    torch.testing.assert_close(load_weights("run"), directory_weights, rtol=0, atol=0)


def test_train_on_dataset_matches_class_directories(color_dataset, constant_schedule_overrides, directory_weights):
    dataset_overrides = {"data.root": ImageDataset(color_dataset / "train"), "data.workers": 1}
    relood.train("demo", "run", overrides=constant_schedule_overrides | dataset_overrides)
    torch.testing.assert_close(load_weights("run"), directory_weights, rtol=0, atol=0)


def test_pair_data_module_takes_dataset(color_dataset):
    data = PairDataModule(
        root=ImageDataset(color_dataset / "train"), batch_size=16, val_images=16, workers=0, pairs_per_step=None
    )
    trainer = pl.Trainer(max_steps=1, accelerator="cpu", logger=False, limit_val_batches=0, enable_progress_bar=False)
    module = PairModule(encoder="test_resnet", pretrained=False, size=32, head=HeadShape(16, 1, 2, 8))
    trainer.fit(module, datamodule=data)
    trainer.save_checkpoint("pairs.ckpt")
    assert PairDataModule.load_from_checkpoint("pairs.ckpt", root=str(color_dataset / "train")).batch_size == 16


def test_load_train_validation_split_finds_packed_validation_split(tmp_path):
    for split in ("train", "val"):
        write_tar(tmp_path / f"set/{split}.tar", {f"{name}/{index}.jpg": b"" for name in "ab" for index in range(2)})
    train, validation, _ = splits.load_train_validation_split("set", None, 0)
    assert train.paths[0] == f"{tmp_path}/set/train.tar#a/0.jpg"
    assert validation.paths[0] == f"{tmp_path}/set/val.tar#a/0.jpg"


def test_load_train_validation_split_recommends_shards_for_large_parquet(color_dataset, tmp_path, monkeypatch, caplog):
    source = pack_directory(color_dataset / "train", tmp_path / "packed", "parquet")
    splits.load_train_validation_split(source, None, 0)
    assert not caplog.text
    monkeypatch.setattr(splits, "ROW_GROUP_CACHE_BYTES", 1000)
    splits.load_train_validation_split(source, None, 0)
    assert f"relood data shrink {source} --out DIR --shards" in caplog.text


@pytest.mark.slow
def test_spawned_processes_resolve_members(color_dataset, make_tiny_model, tmp_path):
    packed = [pack_directory(color_dataset / "test", tmp_path / layout, layout) for layout in ("nested", "parquet")]
    sources = [*packed, ImageDataset(color_dataset / "test")]
    features = relood.embed(sources, model=make_tiny_model(), devices=2)["features"]
    expected = relood.embed(color_dataset / "test", model=make_tiny_model())["features"]
    np.testing.assert_allclose(features, np.tile(expected, (3, 1)), atol=1e-4)


def test_score_lists_packed_images_without_torch(color_dataset, tmp_path):
    packed = [pack_directory(color_dataset / "test", tmp_path / layout, layout) for layout in ("nested", "parquet")]
    program = (
        "import sys; from relood.inference.inputs import iterate_inputs\n"
        "from relood.data.decoding import read_image; import relood.inference.score\n"
        "print(len([read_image(path) for path in iterate_inputs(sys.argv[1:], False, None)]))\n"
        "print('torch' in sys.modules)"
    )
    assert subprocess.check_output([sys.executable, "-c", program, *packed], text=True) == "60\nFalse\n"


def test_score_csv_names_members_that_can_be_scored_again(color_dataset, make_tiny_model, tmp_path, run_cli):
    relood.fit(color_dataset / "support", "detector", make_tiny_model())
    shard = pack_directory(color_dataset / "test", tmp_path, "nested")
    rows = list(csv.DictReader(run_cli("score", "detector", shard)[1].splitlines()))
    assert len(rows) == 30
    assert rows[0]["path"] == f"{tmp_path}/all.tar#ant.tar/0.png"
    (member_row,) = csv.DictReader(run_cli("score", "detector", "all.tar#ant.tar/0.png")[1].splitlines())
    assert float(member_row["score"]) == pytest.approx(float(rows[0]["score"]), abs=1e-3)
