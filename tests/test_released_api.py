"""The released interface: each name, keyword, option and file key that the README, docs and notebooks of 0.2.1 use.

Students keep their notebooks, and users keep their scripts and model files. Add rows; never change or remove one.
The names are strings, so that a refactoring tool cannot rename them together with the code.
"""

import ast
import dataclasses
import inspect
import json
import re
import runpy
import sys
from pathlib import Path
from pkgutil import resolve_name

import h5py
import pytest

ROOT = Path(__file__).parents[1]

# Module: its names. In a call, the number of positional arguments and the keywords are part of the interface.
MODULE_MEMBERS = {
    "mfc_np": """
        MfcError
        Result
        load(name, device)
        load(name, device="cpu")
        read_dataset(path, split="train", subset=10)
        save(model, path)
    """,
    "mfc_np.arrays": "module_of(x)",
    "mfc_np.backbones": """
        ARCHITECTURES
        Architecture
        architecture(name)
        load(name)
    """,
    "mfc_np.backbones.layers": """
        Conv
        LRN
        Pool
        forward
    """,
    "mfc_np.baselines.common.base": "Candidates(boxes, scores, offsets)",
    "mfc_np.baselines.common.crops": "warp(picture, boxes, size, margin, mean_color)",
    "mfc_np.baselines.common.selective_search": """
        segment(image, color_space, scale)
        selective_search(picture, count)
        similarities
    """,
    "mfc_np.baselines.faster_rcnn.anchors": """
        anchor_targets(anchors, boxes)
        anchors(rows, columns)
    """,
    "mfc_np.baselines.hog.model": """
        SHAPES
        hog_map(pixels)
    """,
    "mfc_np.baselines.shared_map.model": """
        from_cells(boxes, level, backbone)
        to_cells(boxes, level, backbone)
    """,
    "mfc_np.baselines.yolo.model": "grid_boxes(outputs)",
    "mfc_np.baselines.yolo.trainer": "grid_targets(boxes, labels, grid_size, class_count)",
    "mfc_np.boxes": """
        area(boxes)
        centers(boxes)
        clip(boxes, size)
        decode(boxes, offsets)
        encode(boxes, targets)
        intersection(a, b)
        iou(a, b)
        nms(boxes, scores, threshold)
        nms(boxes, scores, threshold=0.35)
    """,
    "mfc_np.course": """
        check(function)
        choose_device()
        my_stages(namespace, folder=".")
        paper_model()
        photo(name)
        setup()
        source(function, another_function)
        write_scenes(directory, count, seed=1)
    """,
    "mfc_np.course.exercises": "EXERCISES",
    "mfc_np.course.figures": """
        mark(axis, point)
        mark(axis, point, color, label)
        outline(axis, boxes)
        outline(axis, boxes, color, label="", linewidth=1, linestyle="--", clip_on=False)
        panels(count, rows=2, width=3, height=3)
        show_map(axis, values, title, image, limits=(0, 1))
        show_map(axis, values, title, over=image, limits=(0, 1), cmap="gray")
        show_photo(axis, image)
        show_photo(axis, image, title, ticks=True)
    """,
    "mfc_np.course.figures_geometry": """
        show_coverage(backbone)
        show_pyramid(canvases)
        window_sliders(image, levels, backbone)
    """,
    "mfc_np.course.figures_hog": "show_hog(axis, blocks, title)",
    "mfc_np.course.figures_ladder": """
        gain(step)
        ladder_method()
        show_ladder()
    """,
    "mfc_np.data.images": "read_photo(image)",
    "mfc_np.detections": """
        detections(boxes, scores, vote=True)
        detections(boxes, scores, conf, vote, iou_threshold)
    """,
    "mfc_np.detector": """
        Detector.predict
        Options()
    """,
    "mfc_np.evaluation": """
        evaluate(model, dataset, split="test", subset=10, rules="coco", iou=[0.75], report="report", conf=0.5)
        evaluate(model, dataset, levels=2, aggregate="sum", proposals=100, tiles=True, cache=True)
        evaluate(model, dataset, coco_results="results.json", choose_thresholds=True)
    """,
    "mfc_np.features.levels": """
        plan_level(size, backbone, scale, square=True)
        plan_level(size, backbone, scale=2, square=True)
        render(pixels, level, mean_color)
    """,
    "mfc_np.features.projection": "project(x, weights)",
    "mfc_np.metrics.ap": """
        average_precision(scores, is_true_positive, ground_truth_count)
        judge_point
    """,
    "mfc_np.multifc.blobs": """
        blobs(maps, windows, blob)
        blobs(maps, windows, blob=6)
    """,
    "mfc_np.multifc.context": """
        context_logits(maps, weights)
        with_context(scores, context_scores)
    """,
    "mfc_np.multifc.experts": """
        expert_backward
        experts(x, window_counts, weights)
        experts_backward
    """,
    "mfc_np.multifc.labels": """
        BACKGROUND
        UNUSED
        paper_labels(window_boxes, objects, difficult_objects)
    """,
    "mfc_np.multifc.mining": "hard_negatives",
    "mfc_np.multifc.model": "MultiFC(trunk, classes, weights, settings)",
    "mfc_np.multifc.neck": "neck(blobs, weights)",
    "mfc_np.multifc.nested": """
        nested_fc6(maps, kernels, bias)
        split_kernel(weight, blob)
    """,
    "mfc_np.multifc.plain": "localize",
    "mfc_np.multifc.pyramid": """
        feature_pyramid(feature_map, levels, backbone)
        plan_pyramid(size, backbone, count)
        plan_pyramid(size, backbone, count, square)
        plan_pyramid(size, backbone, count=3, square=True)
        pyramid(image, levels, backbone)
        trunk_levels(levels, backbone, image_size)
    """,
    "mfc_np.multifc.recipes": """
        Recipe(epochs=8, steps=100, shapes=[(3, 6)], refine=False, passthrough_weight=0.4)
        Recipe(levels=3, image_size=392, tiles=True)
    """,
    "mfc_np.multifc.refinement": "refine(detections, feature_map, size, weights)",
    "mfc_np.multifc.scales": "training_levels",
    "mfc_np.multifc.scores": """
        POWER
        class_scores(scores)
        grid_size(level, backbone)
        points(score_maps, size)
        score_maps(boxes, scores, size, grid, aggregate)
        score_maps(boxes, scores, size, grid, aggregate="sum")
    """,
    "mfc_np.multifc.stages": "STAGES",
    "mfc_np.multifc.trainer": "train(dataset, trunk, recipe)",
    "mfc_np.multifc.windows": """
        canvas_boxes(windows, backbone)
        image_boxes(windows, levels, boxes)
        reach_edges(boxes, windows, levels, backbone)
        sub_windows(map_sizes, blob)
        sub_windows(map_sizes, blob, shapes)
        sub_windows(map_sizes, blob=6)
        window_shapes(blob)
        windows_of(levels, backbone)
    """,
    "mfc_np.nn": """
        attention(query, key, value, heads)
        conv2d(x, weight, bias, stride, pad, groups)
        conv2d(x, weight, bias, stride=4)
        conv2d(x, weight, pad=1, groups=1)
        gelu(x)
        layer_norm(x, gain, bias)
        linear(x, weight, bias)
        lrn(x)
        max_pool(x, size, stride)
        max_pool(x, size=3, stride=2)
        relu(x)
        resize_bicubic(x, rows, columns)
        roi_pool(feature_map, regions, size)
        sigmoid(x)
        softmax(logits)
    """,
    "mfc_np.nn.conv": "patches(x, kernel=(11, 11), stride=4)",
    "mfc_np.nn.fast.winograd": "winograd_conv2d(x, weight, pad=1, tile=4)",
    "mfc_np.video": "Reader(path, every=5)",
}

# Name: how the docs or the notebooks get the object. A row may use the rows above it.
OBJECTS = {
    "image": "course.photo('cat').resize((96, 64))",
    "picture": "resolve_name('mfc_np.data.images.read_photo')(image)",
    "model": "mfc_np.load('resnet18')",
    "trunk": "model.trunk",
    "settings": "model.settings",
    "result": "model(image, levels=1, conf=0)",
    "backbone": "resolve_name('mfc_np.backbones.architecture')('alexnet')",
    "conv": "backbone.layers[0]",
    "pool": "next(layer for layer in backbone.layers if type(layer).__name__ == 'Pool')",
    "level": "resolve_name('mfc_np.multifc.pyramid.plan_pyramid')(image.size, trunk.architecture, 1)[0]",
    "windows": "model.windows([level])",
    "canvas": "resolve_name('mfc_np.multifc.pyramid.pyramid')(image, [level], trunk.architecture)[0]",
    "head_outputs": "model.score_images(trunk([canvas[None]], settings.uses_passthrough), [level])[0]",
    "window_labels": "resolve_name('mfc_np.multifc.labels.paper_labels')(*[result.boxes[:1]] * 3)",
    "dataset": "mfc_np.read_dataset(course.write_scenes(directory / 'scenes', 1))",
    "sample": "dataset.samples[0]",
    "sample_image": "sample.read()",
    "report": "resolve_name('mfc_np.evaluation.evaluate')(scene_model, dataset, levels=1)",
    "hog": "mfc_np.load('hog')",
    "rcnn": "mfc_np.load('rcnn')",
    "fast_rcnn": "mfc_np.load('fast-rcnn')",
    "faster_rcnn": "mfc_np.load('faster-rcnn')",
    "yolo": "mfc_np.load('yolo')",
    "candidates": "yolo.candidates(picture, resolve_name('mfc_np.detector.Options')())",
    "exercise": "resolve_name('mfc_np.course.exercises.EXERCISES')['my_iou']",
    "reader": "resolve_name('mfc_np.video.Reader')(str(video_path))",
    "frame": "next(iter(reader))",
}

# Object of OBJECTS: its attributes and methods.
OBJECT_MEMBERS = {
    "model": """
        __call__(image, levels=4, conf=0.1, classes=["cat"], tiles=True, aggregate="sum", proposals=2000)
        classes
        neck_weights
        plain(conv2d=function)
        thresholds
        weights
    """,
    "trunk": """
        __call__(images, with_passthrough=True)
        architecture.name
        preprocess(pixels)
        weights
    """,
    "settings": """
        nms_overlap
        uses_passthrough
        uses_projection
    """,
    "result": """
        boxes
        class_scores
        classes
        counts
        draw(maps=0)
        filter(classes=["cat"], conf=0.8)
        filter(mask)
        image
        labels
        names
        point_scores
        points
        score_maps
        scores
        size
        to_dict()
    """,
    "backbone": """
        blob
        extra
        forward(weights, x)
        mean_color
        one_pass
        passthrough(final_map, intermediate_map)
        stride
    """,
    "conv": """
        groups
        kernel
        name
        pad
        stride
    """,
    "pool": """
        kernel
        pad
        stride
    """,
    "level": """
        canvas
        corner
        map_size(backbone)
        original
        resized
        to_canvas(boxes)
    """,
    "windows": """
        __getitem__(index)
        __len__()
        column
        height
        level
        row
        shape
        width
    """,
    "head_outputs": "outputs",
    "window_labels": "match",
    "dataset": """
        classes
        notes
    """,
    "sample": """
        boxes
        difficult
        labels
        path
        size
    """,
    "sample_image": "pixels",
    "report": """
        mean
        to_dict()
    """,
    "hog": """
        classify(maps)
        convolve(picture)
        propose(size)
    """,
    "rcnn": """
        classify(maps)
        convolve(picture, proposals)
        locate(candidates, size)
    """,
    "fast_rcnn": """
        convolve(picture, level)
        plan(size)
    """,
    "faster_rcnn": "propose(picture, shared_map, level, count)",
    "yolo": "side",
    "candidates": """
        corners
        scores
    """,
    "exercise": """
        notebook
        stub
    """,
    "reader": "problem",
    "frame": """
        image
        number
        time
    """,
}

STAGE_NAMES = """
    conv2d relu lrn max_pool linear attention layer_norm gelu softmax
    plan_pyramid pyramid passthrough project feature_pyramid context_logits
    sub_windows blobs neck experts expert with_context
    canvas_boxes decode image_boxes detections nms iou refine score_maps points class_scores
"""

# Notebook: the headings of its exercises. `check` passes the arguments by position.
EXERCISE_HEADINGS = {
    1: ["my_box_centers(boxes)", "my_count_confident(scores, labels, label, conf)"],
    2: [
        "my_output_side(side, kernel, stride, pad)",
        "my_conv2d(x, weight, bias, stride, pad, groups)",
        "my_max_pool(x, size, stride)",
        "my_lrn(x)",
    ],
    3: [
        "my_window_places(rows, columns, height, width)",
        "my_window_box(row, column, height, width)",
        "my_image_box(box, corner, resized, original)",
        "my_iou(a, b)",
    ],
    4: [
        "my_blob(feature_map, row, column, height, width)",
        "my_expert(x, weight_a, bias_a, weight_b, bias_b)",
        "my_softmax(logits)",
    ],
    5: ["my_score_map(boxes, scores, rows, columns, aggregate)", "my_nms(boxes, scores, threshold, iou)"],
    6: [
        "my_loss_gradient(logits, labels)",
        "my_linear_backward(grad, x, weight)",
        "my_expert_backward(grad, x, weight_a, bias_a, weight_b)",
    ],
    7: ["my_encode(box, target)", "my_decode(box, offsets)"],
    8: ["my_patches(image, side)", "my_layer_norm(x, gain, bias)", "my_attention(query, key, value)"],
    9: ["my_nested_sums(parts)", "my_winograd_saving(tile, kernel)"],
    10: ["my_histogram(dx, dy)", "my_hinge_loss(margins, signs)"],
    11: ["my_roi_pool(region, side)", "my_responsible_cell(box, width, height, side)"],
    12: ["my_mirror(boxes, width)", "my_windows_over(cell, side, size)"],
}

# Command: the options and the choices that its `--help` lists.
COMMAND_OPTIONS = {
    "mfc_np.localize": """
        --model --conf --classes --levels --tiles --no-tiles --tile-size --aggregate --proposals --every --json --csv
        --save --export --gpu sum mean voc coco yolo
    """,
    "mfc_np.train": """
        --data --out --split --holdout --subset --report --backbone --recipe --detector --seed --gpu --scheduler
        --epochs --steps --levels --image-size --tiles --no-tiles --tile-size --scales --experts --labels
        --background-rate --hard-negatives --fine-tune
        paper paper-narrow iou multifc oquab hog rcnn fast-rcnn faster-rcnn yolo
    """,
    "mfc_np.evaluate": """
        --data --model --split --subset --conf --iou --rules --report --coco-results --cache --json --levels
        --aggregate --proposals --tiles --tile-size --gpu --scheduler coco
    """,
    "mfc_np.convert": "resnet18 dinov2 resnet50 alexnet vgg16",
    "mfc_np.cache": "--clear features temporary checkpoints",
    "mfc_np.course": "--notebooks --json",
}

MODEL_NAMES = "resnet18 dinov2 resnet50 alexnet alexnet-paper oquab hog rcnn fast-rcnn faster-rcnn yolo"

MODEL_METADATA_KEYS = "detector backbone classes settings thresholds tile_side training"

# Model: the keys of `settings` in its file.
SETTINGS_KEYS = {
    "resnet18": """
        transfer_fc projection fc6 fc7 fc_a experts regress context square aggregate levels shapes passthrough
        image_size refine
    """,
    "hog": "side per_octave",
    "rcnn": "cells projection proposals",
    "yolo": "scale projection hidden fine_tuned image_size",
}

# Expression on OBJECTS: the keys of the dictionary that it gives.
JSON_KEYS = {
    "result.to_dict()": "width height classes detections",
    "result.to_dict()['classes']['cat']": "score point point_score",
    "result.to_dict()['detections'][0]": "class score box",
    "report.to_dict()": "images trained_on mean classes",
    "report.to_dict()['mean']": "classification point box precision recall",
    "[*report.to_dict()['classes'].values()][0]": "classification point box precision recall conf best_conf",
}


def list_rows(table):
    """The (key, line) pairs of a table whose values have one entry on each line."""
    return [(key, line.strip()) for key, text in table.items() for line in text.strip().splitlines()]


def bind_member(owner, row):
    """Get the member of `owner` that `row` names. If `row` is a call, bind its arguments without calling."""
    node = ast.parse(row, mode="eval").body
    member = owner
    for name in ast.unparse(node.func if isinstance(node, ast.Call) else node).split("."):
        member = getattr(member, name)
    if isinstance(node, ast.Call):
        inspect.signature(member).bind(*node.args, **{keyword.arg: keyword.value for keyword in node.keywords})


class LazyObjects(dict):
    """A namespace that evaluates each row of OBJECTS on first use, so that one broken name fails only its own tests."""

    def __missing__(self, name):
        self[name] = eval(OBJECTS[name], {}, self)
        return self[name]


@pytest.fixture(scope="module")
def objects(shipped, tmp_path_factory):
    import av

    directory = tmp_path_factory.mktemp("released")
    namespace = LazyObjects(directory=directory, video_path=directory / "clip.mp4", resolve_name=resolve_name)
    namespace.update(mfc_np=resolve_name("mfc_np"), course=resolve_name("mfc_np.course"))
    with av.open(str(namespace["video_path"]), "w") as container:
        stream = container.add_stream("mpeg4", 10)
        container.mux([*stream.encode(av.VideoFrame.from_image(namespace["image"])), *stream.encode()])
    classes = (*namespace["dataset"].classes, *shipped.classes)[: len(shipped.classes)]
    model_class = resolve_name("mfc_np.multifc.model.MultiFC")
    namespace["scene_model"] = model_class(shipped.trunk, classes, dict(shipped.weights), shipped.settings)
    return namespace


@pytest.mark.parametrize(("module", "row"), list_rows(MODULE_MEMBERS))
def test_module_member_accepts_released_use(module, row):
    bind_member(resolve_name(f"{module}:"), row)


@pytest.mark.parametrize(("name", "row"), list_rows(OBJECT_MEMBERS))
def test_object_member_accepts_released_use(objects, name, row):
    bind_member(objects[name], row)


@pytest.mark.parametrize("expression", JSON_KEYS)
def test_json_has_released_keys(objects, expression):
    assert set(eval(expression, {}, objects)) >= set(JSON_KEYS[expression].split())


def test_plain_path_has_released_stage_names():
    assert set(resolve_name("mfc_np.multifc.stages:STAGES")) >= set(STAGE_NAMES.split())


@pytest.mark.parametrize("notebook", EXERCISE_HEADINGS)
def test_notebook_has_released_exercises(notebook):
    exercises = resolve_name("mfc_np.course.exercises:EXERCISES")
    for heading in EXERCISE_HEADINGS[notebook]:
        exercise = exercises[heading.partition("(")[0]]
        actual = exercise.notebook, exercise.stub.partition("\n")[0].count(",")
        assert actual == (notebook, heading.count(","))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules:RuntimeWarning")
@pytest.mark.parametrize("command", COMMAND_OPTIONS)
def test_command_has_released_options(command, monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", [command, "--help"])
    monkeypatch.setenv("COLUMNS", "1000")
    with pytest.raises(SystemExit):
        runpy.run_module(command, run_name="__main__")
    assert set(re.findall(r"[\w-]+", capsys.readouterr().out)) >= set(COMMAND_OPTIONS[command].split())


def test_released_models_are_shipped():
    assert {path.stem for path in (ROOT / "weights").glob("*.h5")} >= set(MODEL_NAMES.split())


@pytest.fixture(scope="module", params=SETTINGS_KEYS)
def saved_model(request, objects):
    """A shipped model's name, and the root attributes of the file that `save` writes for it."""
    path = objects["directory"] / f"{request.param}.h5"
    objects["mfc_np"].save(objects["mfc_np"].load(request.param), path)
    with h5py.File(path) as file:
        return request.param, dict(file.attrs)


def test_model_file_has_released_attributes(saved_model):
    assert set(saved_model[1]) >= {"mfc_np", "format_version", "metadata"}


def test_model_file_has_released_metadata_keys(saved_model):
    assert set(json.loads(saved_model[1]["metadata"])) >= set(MODEL_METADATA_KEYS.split())


def test_model_file_has_released_settings_keys(saved_model):
    name, attributes = saved_model
    assert set(json.loads(attributes["metadata"])["settings"]) >= set(SETTINGS_KEYS[name].split())


def test_settings_has_released_fields(objects):
    """Notebook 6 calls `dataclasses.replace` on the settings."""
    assert {field.name for field in dataclasses.fields(objects["settings"])} >= set(SETTINGS_KEYS["resnet18"].split())


def test_dataset_has_samples_field(objects):
    """Notebook 6 calls `dataclasses.replace(dataset, samples=...)`."""
    assert "samples" in {field.name for field in dataclasses.fields(objects["dataset"])}
