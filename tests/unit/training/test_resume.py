import shlex
import shutil
from contextlib import nullcontext

import pytest

from relood import UserError
from relood.data.labels import use_legacy_labels
from relood.training import resume
from tests.helpers.training import NO_VALIDATION, assert_identical, load_weights, read_files, read_metrics

pytestmark = pytest.mark.slow


@pytest.mark.parametrize(
    ("preset", "overrides"),
    [("small-tuned", {"trainer.accumulate_grad_batches": 2}), ("small-tuned", {"model.replay": 40}), ("vit", {})],
    ids=["accumulation", "memory-bank", "mixup"],
)
def test_resume_with_more_steps_matches_uninterrupted_run(train, tmp_path, preset, overrides):
    overrides = overrides | {"model.optimizer.schedule": "constant", "model.optimizer.warmup": 5}
    expected = train(overrides | {"trainer.max_steps": 7}, "uninterrupted", preset)
    train(overrides | {"trainer.max_steps": 3, "data.workers": 2}, "resumed", preset)
    summary = train(overrides | {"trainer.max_steps": 7}, "resumed", preset)

    assert_identical(load_weights(tmp_path / "resumed"), load_weights(tmp_path / "uninterrupted"))
    assert [int(row["step"]) for row in read_metrics(tmp_path / "resumed")] == list(range(8))
    assert (summary["images"], summary["pairs"]) == (expected["images"], expected["pairs"])
    assert train(overrides | {"trainer.max_steps": 7}, "resumed", preset) == summary


def test_resume_accepts_moved_images(finished_run, train, color_dataset, tmp_path):
    root = shutil.copytree(color_dataset / "train", tmp_path / "moved")
    assert train({"data.root": root, "trainer.max_steps": 5})["steps"] == 5


def test_resume_keeps_legacy_labels_of_earlier_release(train, color_dataset, tmp_path, monkeypatch):
    paths = sorted((color_dataset / "train").glob("*/*"))
    rows = [f"{path},{index // 8 - 1:03d},{'train' if index % 2 else 'test'}" for index, path in enumerate(paths)]
    (tmp_path / "list.csv").write_text("\n".join(["path,label,split", *rows]))
    overrides = NO_VALIDATION | {"data.root": tmp_path / "list.csv"}
    with monkeypatch.context() as patch:
        patch.setattr("relood.training.train.use_legacy_labels", lambda enabled: use_legacy_labels())
        train(overrides)
    assert train(overrides | {"trainer.max_steps": 5})["steps"] == 5


def test_resume_rejects_images_modified_in_place(train, color_dataset, tmp_path):
    root = shutil.copytree(color_dataset / "train", tmp_path / "images")
    train(NO_VALIDATION | {"data.root": root})
    expected = read_files(tmp_path / "run")
    for class_name in ("class0", "class1", "class3"):  # at least one of these is not held out
        shutil.copyfile(color_dataset / "test/ant/0.png", root / class_name / "0.png")
    with pytest.raises(UserError, match=r"data\.root does not hold the images"):
        train({"data.root": root, "trainer.max_steps": 6})
    assert read_files(tmp_path / "run") == expected


def test_resume_rejects_other_images(finished_run, train, color_dataset):
    expected = read_files(finished_run)
    with pytest.raises(UserError, match=r"data\.root does not hold the images"):
        train({"data.root": color_dataset / "test", "trainer.max_steps": 6})
    assert read_files(finished_run) == expected


def test_resume_rejects_other_global_batch_size(finished_run, train):
    with pytest.raises(UserError, match=r"16 images.*trainer\.devices.*32"):
        train({"trainer.devices": 2})


@pytest.mark.parametrize(("schedule", "warmup"), [("cosine", 1), ("steps", 0), ("constant", 0.5)])
def test_resume_rejects_length_that_changes_past_learning_rates(train, schedule, warmup):
    overrides = NO_VALIDATION | {"model.optimizer.schedule": schedule, "model.optimizer.warmup": warmup}
    train(overrides)
    with pytest.raises(UserError, match=r"from 4 to 8 steps.*trainer\.max_steps"):
        train(overrides | {"trainer.max_steps": 8})


@pytest.mark.parametrize(
    ("key", "value"),
    [("seed", 1), ("model.loss", "Hinge"), ("data.batch_size", 8), ("model.size", 48), ("trainer.max_steps", 2)],
)
def test_resume_rejects_changed_key_without_writing(finished_run, train, key, value):
    expected = read_files(finished_run)
    with pytest.raises(UserError, match=f"{key} = .*{value};"):
        train({key: value})
    assert read_files(finished_run) == expected


def test_resume_error_gives_command_that_resumes(finished_run, train, run_cli, tmp_path):
    finished_run.rename(tmp_path / "my run")
    with pytest.raises(UserError, match=r"`relood train .*`") as error:
        train({"seed": 1}, "my run")
    _, *arguments = shlex.split(str(error.value).split("`")[-2])
    status, _, stderr = run_cli(*arguments)
    assert status == 0 and "Resuming at step 4 of 4" in stderr


@pytest.mark.parametrize(
    ("step", "image_count", "seed", "message"),
    [(4, 64, 0, None), (None, 64, 0, "same checkpoint"), (4, 63, 0, "from 63 to 64"), (4, 64, 1, "keys or seeds")],
)
def test_require_consistent_ranks_names_difference(monkeypatch, tmp_path, step, image_count, seed, message):
    gathered = []
    monkeypatch.setattr(resume, "all_gather_object", lambda value: gathered.append(value) or gathered)
    resume.require_consistent_ranks(tmp_path, 4, 64, {"seed": 0, "data": {"root": "a"}, "trainer": {}})
    config = {"seed": seed, "data": {"root": "a-copy"}, "trainer": {}}
    with pytest.raises(UserError, match=message) if message else nullcontext():
        resume.require_consistent_ranks(tmp_path, step, image_count, config)
