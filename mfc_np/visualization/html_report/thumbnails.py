"""The report's thumbnails: an image with its labelled objects and with its detections, coloured by outcome."""

import io

from PIL import Image, ImageColor

from mfc_np.metrics.error_analysis import ImageAnalysis
from mfc_np.visualization import draw

SIZE_RANGE = 560, 800

COLORS = {
    "correct": "#5fe08a",
    "wrong class": "#e08aff",
    "loose box": "#ffd84d",
    "duplicate": "#6cc4ff",
    "background": "#ff9a4d",
    "missed": "#ff6b7d",
    "ignored": "#c8c8c8",
}


def draw_thumbnails(analysis: ImageAnalysis) -> tuple[bytes, bytes]:
    """Return two JPEG files: the image with its labelled objects, and the image with its detections."""
    objects, result = analysis.objects, analysis.result
    colors = {outcome: ImageColor.getrgb(color) for outcome, color in COLORS.items()}
    object_overlays = [
        draw.Overlay(box, colors[outcome], result.classes[label], legend=outcome)
        for box, label, outcome in zip(objects.boxes, objects.labels, analysis.object_outcomes, strict=True)
    ]
    detections = zip(result.boxes, result.names, result.scores, analysis.box_outcomes, strict=True)
    detection_overlays = [
        draw.Overlay(box, colors[outcome], name, score, legend=outcome) for box, name, score, outcome in detections
    ]
    image = analysis.sample.read(max(SIZE_RANGE)).pixels
    object_image = draw.draw_overlays(image, result.size, object_overlays, size_range=SIZE_RANGE)
    detection_image = draw.draw_overlays(image, result.size, detection_overlays, size_range=SIZE_RANGE)
    return _encode_jpeg(object_image), _encode_jpeg(detection_image)


def _encode_jpeg(image: Image.Image) -> bytes:
    buffer = io.BytesIO()
    image.save(buffer, "JPEG", quality=80, subsampling=0)  # chroma subsampling would blur the colours of thin lines
    return buffer.getvalue()
