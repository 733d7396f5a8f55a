"""Score with the ONNX model from `relood export`. This module does not import torch, which would dominate start-up."""

import copy
import json
from collections.abc import Iterator, Sequence
from importlib.util import find_spec
from itertools import batched, repeat

import numpy as np
from PIL import Image

from relood.data.decode_spec import DecodeSpec
from relood.data.decoding import UnreadableImageError, read_image
from relood.data.readers.embeddings import EmbeddingTable
from relood.data.resize import ResizeSpec
from relood.errors import UserError, require, summarize_error
from relood.files import StrPath, expand_path
from relood.inference.metadata import CalibrationMetadata
from relood.inference.predictions import validate_acceptance_rate
from relood.inference.predictor import FileBatch, ImageOutput, Predictor
from relood.utils.telemetry import import_without_telemetry

# The graph's outputs, in order. Only a detector with class probabilities has the last one, and an export from 0.2.0 has
# only the first four.
OUTPUT_NAMES = ["score", "known", "class", "p_value", "class_probability", "class_probabilities"]


class OnnxDetector(Predictor[np.ndarray]):
    """Makes the predictions of the exported `FittedDetector`, with onnxruntime. Get one from `relood.load`.

    Attributes:
        classes: The class names that a prediction can have.
    """

    _image_batch_size = 4
    _feature_batch_size = 64

    def __init__(self, path: StrPath) -> None:
        require(find_spec("onnxruntime"), "Scoring with ONNX needs the `onnx` extra: pip install '.[onnx]'.")
        try:
            self.session = import_without_telemetry("onnxruntime").InferenceSession(expand_path(path))
        except Exception as error:  # onnxruntime's exceptions have no common base class
            raise UserError(f"{path} is not a valid model from `relood export` ({summarize_error(error)}).") from error
        self.path = path
        self.accept: float | None = None  # replaces the stored threshold
        self.input_name = self.session.get_inputs()[0].name
        self.output_names = [output.name for output in self.session.get_outputs()]

        properties = self.session.get_modelmeta().custom_metadata_map
        require(
            properties.keys() >= CalibrationMetadata.__required_keys__,
            f"{path} is from 0.1.0; run `relood export` again.",
        )
        self.classes = json.loads(properties["classes"])
        self.input_size = int(properties["size"])  # the image size, or the feature dimension
        decode_spec = DecodeSpec.from_json(json.loads(properties.get("intensity_windows", "null")))
        self.resize_spec = ResizeSpec(properties["view"], self.input_size, decode_spec)
        self.metadata = CalibrationMetadata(
            asked_acceptance=json.loads(properties["asked_acceptance"]),
            calibration_images=json.loads(properties["calibration_images"]),
        )
        # An export from 0.2.0 has neither of these.
        self._stored_feature_dim: int | None = json.loads(properties.get("feature_dim", "null"))
        self._source_fingerprint = properties.get("weights")

    def accepting(self, accept: float) -> OnnxDetector:
        """Return this detector with the threshold for another acceptance rate.

        Args:
            accept: The fraction of new known images to accept (the true positive rate), between 0 and 1.

        Returns:
            A new detector that shares this one's onnxruntime session.

        Raises:
            UserError: If `accept` is out of range.
        """
        validate_acceptance_rate(accept)
        detector = copy.copy(self)
        detector.accept = accept
        detector.metadata = self.metadata | {"asked_acceptance": accept}
        return detector

    @property
    def _has_class_probabilities(self) -> bool:
        return "class_probabilities" in self.output_names

    @property
    def _feature_dim(self) -> int | None:
        return self._stored_feature_dim

    @property
    def _takes_features(self) -> bool:
        return self.input_name == "features"

    def _validate_table(self, table: EmbeddingTable) -> None:
        require(self._takes_features, f"{self.path} takes only images, got the embeddings {table}.")
        feature_dim = table.features.shape[1]
        require(
            feature_dim == self.input_size,
            f"The features in {table} have dimension {feature_dim}, and {self.path} expects {self.input_size}.",
        )
        if self._source_fingerprint and (table_fingerprint := table.metadata.get("weights")):
            require(
                table_fingerprint == self._source_fingerprint,
                f"{table} was embedded with {table.metadata['model']}, and {self.path} was fitted on embeddings of "
                "other weights; compute all of them with one model.",
            )

    def _require_image_input(self) -> None:
        require(not self._takes_features, f"{self.path} takes only embeddings, got an image.")

    def _score_features(self, features: np.ndarray) -> list[ImageOutput]:
        return self._run_session(np.ascontiguousarray(features))

    def _score_files(self, paths: Iterator[str]) -> Iterator[FileBatch]:
        self._require_image_input()
        for batch_paths in batched(paths, self._image_batch_size, strict=False):
            pixels = []
            errors: list[str | None] = []
            for path in batch_paths:
                try:
                    image, _ = read_image(path, self.resize_spec.min_decode_size, self.resize_spec.decode_spec)
                except UnreadableImageError as error:
                    errors.append(error.reason)
                else:
                    errors.append(None)
                    pixels.append(self._preprocess_image(image))
            outputs = self._run_session(np.stack(pixels)) if pixels else []
            yield FileBatch(batch_paths, errors, outputs)

    def _preprocess_image(self, image: Image.Image) -> np.ndarray:
        return np.asarray(self.resize_spec.resize(image)).transpose(2, 0, 1)

    def _score_pixel_batches(self, batches: Iterator[Sequence[np.ndarray]]) -> Iterator[list[ImageOutput]]:
        self._require_image_input()
        for pixels in batches:
            yield self._run_session(np.stack(pixels))

    def _run_session(self, inputs: np.ndarray) -> list[ImageOutput]:
        arrays = self.session.run(self.output_names, {self.input_name: inputs})
        scores, is_known, labels, p_values = arrays[:4]
        probability_rows = arrays[-1] if self._has_class_probabilities else repeat(None)
        require(np.isfinite(scores).all(), f"{self.path} produces NaN or infinite scores; its weights are corrupt.")
        if self.accept is not None:
            require(
                not np.isnan(p_values).any(),
                f"A detector from 0.1.0 stores only one threshold, so `accept` cannot be {self.accept:g}; omit it.",
            )
            is_known = p_values >= round(1 - self.accept, 12)  # rounded as the stored rejection rates are
        columns = [column.tolist() for column in (scores, is_known, labels, p_values)]
        return list(map(ImageOutput, *columns, probability_rows, repeat(None)))
