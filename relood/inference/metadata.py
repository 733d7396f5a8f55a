"""The metadata that is stored with a fitted detector. The keys are part of the file formats."""

from typing import NotRequired, TypedDict


class CalibrationMetadata(TypedDict):
    """The part of the metadata that an ONNX export stores too.

    Attributes:
        asked_acceptance: The requested acceptance rate of known images.
        calibration_images: The number of images that set the threshold, counting near-duplicates once.
    """

    asked_acceptance: float
    calibration_images: int


class DetectorMetadata(CalibrationMetadata):
    """The settings and calibration statistics of a `FittedDetector`.

    Attributes:
        detector: The detector spec, such as `knn:k=5`.
        view: The resize mode.
        least_contrast: The block contrast below which an image is rejected as blank; 0 disables the check.
        relood: The version that fitted the detector.
        classes: The class names that a prediction can have. For a detector that uses a classifier, these are the
            classifier's.
        support_classes: The class names of the support set.
        precision: The encoder's precision during fitting.
        comparisons: The number of stored vectors that each image is compared with.
        unlabelled_images: The number of unlabeled images that the detector was adapted to.
        class_temperature: The temperature of the softmax that turns class scores into class probabilities. It is None
            if the detector cannot rank classes, if the support classes are not its classifier's, and before format 3.
        intensity_windows: The result of `DecodeSpec.to_json`. It is absent before format 3.
        max_false_accept: After `calibrate` with `unknown`, the limit that determined the threshold.
        unknown_images: The number of distinct images that this limit was set on.
        expected_acceptance: The rate nearest to `asked_acceptance` that `calibration_images` can guarantee.
        accepted_before: After `calibrate`, the fraction of its images that the previous threshold accepted.
    """

    detector: str
    view: str
    least_contrast: float
    relood: str
    classes: list[str]
    support_classes: list[str]
    precision: str
    comparisons: int
    unlabelled_images: int
    class_temperature: float | None
    intensity_windows: NotRequired[dict[str, list[float]] | None]
    max_false_accept: NotRequired[float]
    unknown_images: NotRequired[int]
    expected_acceptance: NotRequired[float]
    accepted_before: NotRequired[float]
