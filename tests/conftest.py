import json
import os
from pathlib import Path
from unittest import mock

import numpy as np
import pytest
import torch
from hypothesis import settings
from PIL import Image

from relood.cli import main
from relood.migrations.versions import CHECKPOINT_FORMAT
from relood.models.encoders.factory import create_encoder
from relood.models.model import HeadsConfig, Model
from relood.models.relation import HeadShape

os.environ["ORT_DISABLE_TELEMETRY"] = "1"  # the tests import onnxruntime themselves
settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=40, database=None)
settings.load_profile("seeded")
# Long files start first, so that the workers finish together. The other regression tests wait for the features that
# the first file caches.
TEST_ORDER = (
    "tests/regression/test_acceptance_rates.py",
    "tests/regression/test_default_model.py",
    "tests/integration/",
    "tests/compatibility/",
    "tests/regression/",
)


def pytest_xdist_setupnodes(specs):
    """Divide the cores among the workers, each of which would otherwise use all of them."""
    os.environ.setdefault("OMP_NUM_THREADS", str(max(1, torch.get_num_threads() // len(specs))))


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    for item in items:
        if "real_data_directory" in item.fixturenames:
            item.add_marker(pytest.mark.slow)
    items.sort(key=get_order_index)


def get_order_index(item):
    indices = (index for index, prefix in enumerate(TEST_ORDER) if item.nodeid.startswith(prefix))
    return next(indices, len(TEST_ORDER))


@pytest.fixture(scope="session", autouse=True)
def shared_feature_cache(tmp_path_factory, worker_id):
    """A temporary cache that all xdist workers share, so that the real images are encoded once."""
    directory = tmp_path_factory.getbasetemp()
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("RELOOD_CACHE", str((directory if worker_id == "master" else directory.parent) / "cache"))
        yield


@pytest.fixture(scope="session")
def real_data_directory():
    """The directory of real images and reference values."""
    directory = Path(os.environ.get("RELOOD_TEST_DATA", Path(__file__).parents[2] / "shared" / "data"))
    if not directory.is_dir():
        fail_or_skip = pytest.fail if os.environ.get("CI") else pytest.skip
        fail_or_skip(f"no real images at {directory}; set RELOOD_TEST_DATA")
    return directory.resolve()


@pytest.fixture(scope="session")
def write_class_images():
    """A function that writes `directory/<class>/<index>.png`: noise around a color seeded by the class name."""

    def write_images(directory, classes, count=6, seed=0, image_size=32):
        rng = np.random.default_rng(seed)
        for name in classes:
            color = np.random.default_rng(list(name.encode())).uniform(40, 215, 3)
            (directory / name).mkdir(parents=True, exist_ok=True)
            for index in range(count):
                pixels = (color + rng.normal(0, 8, 3) + rng.normal(0, 20, (image_size, image_size, 3))).clip(0, 255)
                Image.fromarray(pixels.astype(np.uint8)).save(directory / name / f"{index}.png")
        return directory

    return write_images


@pytest.fixture(scope="session")
def make_gaussian_features():
    """A function that returns `(features, labels)`: noise around a center seeded by the class name."""

    def create(classes, count, seed=0, noise_std=0.7, feature_dim=48):
        centers = [np.random.default_rng(list(name.lower().encode())).normal(0.5, 1, feature_dim) for name in classes]
        noise = np.random.default_rng([seed, *"".join(classes).encode()]).normal(
            0, noise_std, (len(classes), count, feature_dim)
        )
        return (np.array(centers)[:, None] + noise).reshape(-1, feature_dim).astype("f4"), np.repeat(classes, count)

    return create


@pytest.fixture(scope="session")
def color_dataset(write_class_images, tmp_path_factory):
    """The directories `support` (three classes), `test` (those and two more) and `train` (eight others)."""
    root = tmp_path_factory.mktemp("colors")
    write_class_images(root / "support", ["ant", "bee", "cat"], count=10)
    write_class_images(root / "test", ["ant", "bee", "cat", "dog", "eel"], seed=1)
    write_class_images(root / "train", [f"class{index}" for index in range(8)], count=8, seed=2)
    return root


@pytest.fixture(scope="session")
def make_tiny_model():
    """A function that returns a small random model, by default with a classifier and a relation head."""

    def create(seed=0, heads=None):
        torch.manual_seed(seed)
        heads = heads or HeadsConfig(relation=HeadShape(16, 2, 2, 8, init_std=0.3), classes=["ant", "bee", "cat"])
        return Model(create_encoder("test_resnet", pretrained=False, size=32), heads).eval()

    return create


@pytest.fixture(scope="session")
def ensemble_spec(tmp_path_factory):
    """`A+B` for the checkpoints of two small random models, of 32 and 48 px."""
    directory = tmp_path_factory.mktemp("ensemble")
    for size in (32, 48):
        torch.manual_seed(size)
        model = Model(create_encoder("test_resnet", pretrained=False, size=size), HeadsConfig())
        weights = {f"model.{key}": tensor for key, tensor in model.state_dict().items()}
        metadata = {"format": CHECKPOINT_FORMAT, "model": model.get_serializable_config()}
        torch.save({"state_dict": weights, "relood": metadata}, directory / f"{size}.ckpt")
    return f"{directory / '32.ckpt'}+{directory / '48.ckpt'}"


@pytest.fixture(scope="session")
def tiny_clip_spec(tmp_path_factory):
    """The model specification of a small random CLIP."""
    import open_clip

    directory = tmp_path_factory.mktemp("clip")
    vision = {"image_size": 32, "layers": 1, "width": 64, "patch_size": 8}
    text = {"context_length": 16, "vocab_size": 49408, "width": 16, "heads": 2, "layers": 1}
    (directory / "tiny-clip.json").write_text(json.dumps({"embed_dim": 16, "vision_cfg": vision, "text_cfg": text}))
    open_clip.add_model_config(directory / "tiny-clip.json")
    torch.save(open_clip.create_model("tiny-clip").state_dict(), directory / "clip.pt")
    return f"open_clip:tiny-clip:{directory / 'clip.pt'}"


@pytest.fixture(scope="session")
def tiny_dinov2_spec(tmp_path_factory):
    """The model specification of a small random DINOv2 from transformers."""
    import transformers

    directory = tmp_path_factory.mktemp("dinov2")
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "image_size": 32, "patch_size": 8}
    transformers.Dinov2Model(transformers.Dinov2Config(**sizes)).save_pretrained(directory)
    return f"hf:{directory}"


@pytest.fixture(scope="session")
def fast_training_overrides(color_dataset):
    """Overrides that make any preset train in under a second."""
    return {
        "data.root": str(color_dataset / "train"),
        "data.batch_size": 16,
        "data.val_images": 16,
        "model.encoder": "test_resnet",
        "model.pretrained": False,
        "model.size": 32,
        "trainer.accelerator": "cpu",
        "trainer.max_steps": 4,
        "trainer.log_every_n_steps": 1,
    }


@pytest.fixture
def run_cli(capsys):
    """A function that runs the command line in this process, and returns its exit status, stdout and stderr."""

    def run(*arguments):
        capsys.readouterr()
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return run


@pytest.fixture
def restored_environment():
    """`os.environ`, restored afterwards, for code that sets variables as Lightning's launcher does."""
    with mock.patch.dict(os.environ):
        yield os.environ
