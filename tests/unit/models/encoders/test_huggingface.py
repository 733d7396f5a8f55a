import json
from pathlib import Path

import pytest
import transformers
from PIL import Image

import relood
from relood import UserError
from tests.helpers.networks import PIXELS, assert_features_close, assert_logits_close, perturb_weights, round_trip_model

TRANSFORMER_SIZES = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2, "intermediate_size": 16}
VIT_SIZES = TRANSFORMER_SIZES | {"image_size": 32, "patch_size": 8}


def save_with_processor(network, **processor_options):
    """Save `network` and an image processor in the directory `saved`, and return the processor's output for PIXELS."""
    processor = transformers.ViTImageProcessor(size={"height": 32, "width": 32}, **processor_options)
    perturb_weights(network).save_pretrained("saved")
    processor.save_pretrained("saved")
    return processor([Image.fromarray(image.permute(1, 2, 0).numpy()) for image in PIXELS], return_tensors="pt")


def test_classifier_keeps_logits_and_class_names_in_self_contained_detector(color_dataset):
    config = transformers.ResNetConfig(embedding_size=8, hidden_sizes=[16], depths=[1], id2label=dict(enumerate("xyz")))
    network = transformers.ResNetForImageClassification(config)
    inputs = save_with_processor(network, image_mean=[0.1, 0.2, 0.3], image_std=[0.4, 0.3, 0.2])
    relood.fit(color_dataset / "support", "detector", "hf:saved", "msp")
    Path("saved").rename("moved")
    fitted = relood.load("detector")
    assert fitted.classes == ["x", "y", "z"]
    assert b"saved" not in Path("detector").read_bytes()
    assert_logits_close(fitted.model, network(**inputs).logits)


def test_clip_features_are_image_embeddings():
    text_config = TRANSFORMER_SIZES | {"vocab_size": 9, "bos_token_id": 0, "eos_token_id": 2}
    network = transformers.CLIPModel(transformers.CLIPConfig(text_config=text_config, vision_config=VIT_SIZES))
    expected = network.get_image_features(**save_with_processor(network)).pooler_output
    assert_features_close(round_trip_model(relood.load_model("hf:saved")), expected)


def test_vit_features_are_class_token_without_pooler():
    network = transformers.ViTModel(transformers.ViTConfig(**VIT_SIZES), add_pooling_layer=False)
    expected = network(**save_with_processor(network, do_normalize=False)).last_hidden_state[:, 0]
    assert_features_close(round_trip_model(relood.load_model("hf:saved")), expected)


@pytest.mark.parametrize(
    ("config_changes", "pattern"),
    [
        ({"model_type": "mine", "auto_map": {"AutoConfig": "mine.Config"}}, "saved .*mine.*remote code"),
        ({"model_type": "bert"}, "saved .*not an image model.*bert"),
        ({"num_hidden_layers": 2}, r"saved .*missing .*layers?\.1\."),
    ],
)
def test_unsupported_directory_is_rejected(config_changes, pattern):
    save_with_processor(transformers.ViTModel(transformers.ViTConfig(**VIT_SIZES)))
    config_path = Path("saved/config.json")
    config_path.write_text(json.dumps(json.loads(config_path.read_text()) | config_changes))
    with pytest.raises(UserError, match=pattern):
        relood.load_model("hf:saved")
