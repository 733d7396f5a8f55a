import argparse
import os
import zipfile
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image
from safetensors.torch import save_file
from torch import nn

import relood
from relood import UserError
from tests.helpers.networks import (
    CENTERED_INPUTS,
    CENTERED_OVERRIDES,
    add_prefix,
    assert_logits_close,
    create_small_resnet,
)

CHECKPOINT_LAYOUTS = {
    "plain": lambda state_dict: state_dict,
    "parallel_and_compiled": lambda state_dict: {"model": add_prefix("module._orig_mod.", state_dict), "epoch": 3},
    "partly_parallel": lambda state_dict: {
        key.replace("layer1.", "layer1.module."): tensor for key, tensor in state_dict.items()
    },
    "lightning": lambda state_dict: {
        "state_dict": add_prefix("net.body.", state_dict),
        "hyper_parameters": {"root": Path()},
    },
    "training_script": lambda state_dict: {
        "model_state_dict": state_dict,
        "optimizer": {"state": {0: {"momentum_buffer": torch.zeros(2, 2)}}, "param_groups": [{"lr": 0.1}]},
        "args": argparse.Namespace(lr=0.1),
        "best": np.float64(0.9),
        "history": np.arange(3),
        "loss": torch.tensor(0.1),
    },
}


@pytest.fixture(scope="module")
def network():
    torch.manual_seed(0)
    return create_small_resnet()


def assert_saved_weights_match(network):
    assert_logits_close(relood.load_model("timm:test_resnet:w.pt", **CENTERED_OVERRIDES), network(CENTERED_INPUTS))


@pytest.mark.parametrize("layout", CHECKPOINT_LAYOUTS)
def test_reader_finds_state_dict_without_warning(network, layout, caplog):
    torch.save(CHECKPOINT_LAYOUTS[layout](network.state_dict()), "w.pt")
    assert_saved_weights_match(network)
    assert not caplog.records


def test_reader_detects_safetensors_by_content(network, caplog):
    save_file(network.state_dict(), "w.pt")
    assert_saved_weights_match(network)
    assert not caplog.records


def test_reader_warns_about_second_state_dict(network, caplog):
    torch.save({"ema": create_small_resnet().state_dict(), "model": {"state_dict": network.state_dict()}}, "w.pt")
    assert_saved_weights_match(network)
    assert "ignoring 'ema'" in caplog.text


def test_reader_error_has_working_conversion_for_legacy_pickle(network):
    torch.save(network.state_dict(), "old.pt", _use_new_zipfile_serialization=False)
    with pytest.raises(UserError, match=r"old\.pt.*1\.6") as error:
        relood.load_model("timm:test_resnet:old.pt")
    conversion = str(error.value).split("convert it with ")[1].removesuffix(".")
    exec(conversion, {"torch": torch, "FILE": "old.pt", "NEW_FILE": "w.pt"})
    assert_saved_weights_match(network)


def test_reader_rejects_checkpoint_without_running_its_code(tmp_path):
    class DirectoryCreator:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "created"),)

    torch.save({"state_dict": DirectoryCreator()}, "unsafe.ckpt")
    with pytest.raises(UserError, match=r"unsafe\.ckpt.*could run code"):
        relood.load_model("unsafe.ckpt")
    assert not (tmp_path / "created").exists()


@pytest.fixture(scope="module")
def unsupported_files(tmp_path_factory, make_tiny_model, color_dataset):
    """A directory of files that users may mistake for a checkpoint."""
    import onnx

    directory = tmp_path_factory.mktemp("unsupported")
    relood.fit(color_dataset / "support", directory / "detector", make_tiny_model(), "prototype")
    np.save(directory / "a.npy", np.zeros(3))
    np.savez(directory / "a.npz", features=np.zeros(3))
    onnx.save(onnx.helper.make_model(onnx.helper.make_graph([], "empty", [], [])), directory / "a.onnx")
    with zipfile.ZipFile(directory / "script.pt", "w") as archive:  # the layout of torch.jit.save
        for name in ("data.pkl", "constants.pkl"):
            archive.writestr(f"script/{name}", "")
    torch.save(nn.Linear(2, 2), directory / "module.pt")
    (directory / "truncated.pt").write_bytes((directory / "module.pt").read_bytes()[:200])
    Image.new("RGB", (8, 8)).save(directory / "a.png")
    return directory


@pytest.mark.parametrize("prefix", ["", "timm:resnet18:"])
@pytest.mark.parametrize(
    ("file_name", "file_format"),
    [
        ("detector", "a fitted detector"),
        ("a.npy", "NumPy"),
        ("a.npz", "NumPy"),
        ("a.onnx", "an ONNX graph"),
        ("script.pt", "TorchScript"),
        ("module.pt", "pickled nn.Module"),
        ("truncated.pt", "a truncated"),
        ("a.png", "an image"),
    ],
)
def test_reader_names_format_of_unsupported_file(unsupported_files, prefix, file_name, file_format):
    with pytest.raises(UserError, match=f"{file_name} .*{file_format}"):
        relood.load_model(f"{prefix}{unsupported_files / file_name}")
