"""Images, and labelled images in the VOC, COCO, YOLO and LabelMe formats.

`dataset.read_dataset` is the entry point. It has three steps:

1. Each module of `formats` lists a `LabelEntry` for each image that its label files describe.
2. `sources` selects the entries of a split and reads them. It counts the images that have no entry.
3. `dataset` decodes the images, and `label_validation` compares them with their labels.

The readers keep one invariant, which `tests/data/test_invariant.py` checks:

- Each image and label file under the given path is read with its split, or is counted in a note with the reason.
- Two sources that disagree are an error that names both.
- A path inside a file never silently redirects the read to another copy of the data set.
"""
