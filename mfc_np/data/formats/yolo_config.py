"""The files that give the class names of YOLO labels: `data.yaml`, and lists such as `classes.txt`."""

import re
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cache, cached_property
from pathlib import Path, PurePosixPath
from typing import Any

from mfc_np.data import layout
from mfc_np.data.annotations import Note, get_class_key, normalize_class_name
from mfc_np.data.file_index import FileIndex, parse_path
from mfc_np.data.files import group_by_directory
from mfc_np.data.formats import parsing
from mfc_np.data.layout import get_directory_key
from mfc_np.errors import MfcError, describe_error

YAML_SUFFIXES = (".yaml", ".yml")
STANDARD_YAML_STEMS = ("data", "dataset")
CLASS_LIST_NAMES = ("classes.txt", "_classes.txt", "labels.txt", "_darknet.labels")
MAX_NUMBERED_CLASSES = 100_000
LABEL_ROW_PATTERN = re.compile(rb"(?:\s*#.*\n)*\s*\d+(\.0*)?([ \t,;]+[-+.,\deE]+){4}")


@dataclass(frozen=True, eq=False)
class YoloConfig:
    """What the file at `path` declares about a data set."""

    path: Path
    names: dict[int, str]
    has_numbered_names: bool = False
    """Whether the file gives only `nc`, so that the names are `class_0`, `class_1` and so on."""
    splits: dict[str, list[PurePosixPath]] = field(default_factory=dict)
    """The image directories and image lists of each split, as declared, joined to `path:`."""
    keypoint_value_count: int = 0
    """The number of values that `kpt_shape` adds after each box."""
    task: str | None = None


def is_label_file(path: Path) -> bool:
    """Return whether a text file starts with a row of YOLO labels."""
    return LABEL_ROW_PATTERN.match(parsing.read_header(path)) is not None


def is_class_list(path: Path) -> bool:
    """Return whether a file is named like a list of classes, and is not the label file of `classes.jpg`."""
    return (path.name.lower() in CLASS_LIST_NAMES or path.suffix.lower() == ".names") and not is_label_file(path)


def read_class_list(path: Path) -> YoloConfig:
    """Read a file with one class name a line."""
    lines = "\n".join(parsing.read_lines(path)).rstrip().split("\n")
    if not all(lines):
        raise MfcError(f"{path}: line {lines.index('') + 1} is empty, so the class indices are ambiguous")
    try:
        return YoloConfig(path, dict(enumerate(map(normalize_class_name, lines))))
    except ValueError as error:
        raise MfcError(f"{path}: {error}") from error


def read_yaml_if_relevant(path: Path) -> YoloConfig | None:
    """Read a data set's YAML file. Return None for any other file."""
    if path.suffix.lower() not in YAML_SUFFIXES or not re.search(rb"names|nc:", parsing.read_header(path, 1 << 20)):
        return None
    try:
        return read_yaml(path)
    except MfcError:
        if path.stem in STANDARD_YAML_STEMS:
            raise
        return None


def read_yaml(path: Path) -> YoloConfig:
    """Read a data set's YAML file."""
    import yaml

    try:
        # Every value stays a string, so a class may be named `no`.
        content = yaml.load(parsing.read_bytes(path), yaml.BaseLoader)
    except (yaml.YAMLError, RecursionError) as error:
        raise MfcError(f"{path}: malformed YAML: {' '.join(str(error).split())[:200]}") from error
    try:
        if not isinstance(content, dict):
            raise ValueError("it has no `names`")
        point_count, values_per_point = map(int, content.get("kpt_shape") or (0, 0))
        names, splits = _parse_names(content, path), _parse_splits(content)
        return YoloConfig(
            path, names, not content.get("names"), splits, point_count * values_per_point, content.get("task")
        )
    except (TypeError, ValueError) as error:
        raise MfcError(f"{path}: not a YOLO data set file: {describe_error(error)}") from error


def _parse_names(content: dict[str, Any], path: Path) -> dict[int, str]:
    names = content.get("names")
    if isinstance(names, str) and names.lower().endswith((".txt", ".names")):
        return read_class_list(path.parent / parse_path(names).name).names
    if not names and "nc" in content:
        names = [f"class_{index}" for index in range(min(int(content["nc"]), MAX_NUMBERED_CLASSES))]
    if isinstance(names, list):
        names = dict(enumerate(names))
    if not names or not isinstance(names, dict) or not all(isinstance(name, str) for name in names.values()):
        raise ValueError("`names` is not a list of class names")
    return {int(index): normalize_class_name(name) for index, name in names.items()}


def _parse_splits(content: dict[str, Any]) -> dict[str, list[PurePosixPath]]:
    def parse_paths(value: object) -> list[PurePosixPath]:
        values = value if isinstance(value, list) else [value]
        return [parse_path(text) for text in values if isinstance(text, str) and text not in ("", "null", "~")]

    root = PurePosixPath(*parse_paths(content.get("path")))
    splits = [key for key in content if layout.get_name_key(key) in layout.ROLES]
    splits.sort(key=lambda split: layout.get_role(split) != "train")
    return {split: [root / path for path in parse_paths(content[split])] for split in splits}


def merge_configs(configs: Sequence[YoloConfig]) -> YoloConfig:
    """Return the union of the configurations of one label directory. Raise if they give an index two names.

    One may have more classes than another, because labelImg appends new classes to `classes.txt` alone.
    """
    named_configs = [config for config in configs if not config.has_numbered_names] or configs[:1]
    origins: dict[int, YoloConfig] = {}
    for config in named_configs:
        for index, name in config.names.items():
            origin = origins.setdefault(index, config)
            if get_class_key(origin.names[index]) != get_class_key(name):
                raise MfcError(
                    f"{origin.path} and {config.path} disagree: class {index} is {origin.names[index]!r} in one and "
                    f"{name!r} in the other; correct or remove the one that the label files do not follow"
                )
    return replace(
        max(named_configs, key=lambda config: len(config.names)),
        names={index: origin.names[index] for index, origin in origins.items()},
        keypoint_value_count=max(config.keypoint_value_count for config in configs),
        task=next((config.task for config in configs if config.task), None),
    )


class ConfigLookup:
    """Finds the class names of a label directory, in time that does not depend on the number of directories."""

    def __init__(
        self, index: FileIndex, configs: Sequence[YoloConfig], label_paths: Sequence[Path], notes: list[Note]
    ) -> None:
        self._root = index.root
        self._notes = notes
        self._configs = {config.path: config for config in configs}
        self._paths = group_by_directory([*self._configs, *filter(is_class_list, index.files)])
        self._label_keys = set(map(get_directory_key, group_by_directory(label_paths)))
        self._yaml_paths: dict[Path, set[Path]] = defaultdict(set)
        """For each directory, the YAML files that put its images into a split."""
        self._split_paths: set[Path] = set()
        self.find_config = cache(self._find_config)

    def add_split(self, directory: Path, path: Path) -> None:
        """Record that the YAML file or list at `path` names images of `directory`. Call it before `find_config`."""
        if path in self._configs:
            self._yaml_paths[directory].add(path)
            self._split_paths.add(path)

    def has_config(self, directory: Path) -> bool:
        """Return whether `directory` itself holds a YAML file or a class list."""
        return directory in self._paths

    def _find_config(self, directory: Path) -> YoloConfig | str | None:
        """Return the merged configuration of a label directory, an error message, or None.

        All the files in `directory` and its ancestors apply, except outer ones that describe other labels.
        """
        yaml_paths = sorted(self._yaml_paths[directory])
        paths = list(yaml_paths)
        for parent in (directory, *directory.parents):
            key = get_directory_key(parent)
            if not paths or key not in self._label_keys or key == get_directory_key(directory):
                excluded_paths = self._split_paths if paths and not yaml_paths else ()
                paths += [path for path in self._paths.get(parent, ()) if path not in excluded_paths]
            if any(parent == path.parent for path in yaml_paths):
                break
        if paths:
            return self._merge_files(paths)
        if isinstance(config := self._distant_config, YoloConfig):
            self._notes.append((f"directories without class names, read with those of {config.path}", directory))
        return config

    @cached_property
    def _distant_config(self) -> YoloConfig | str | None:
        """The class names from any other directory, such as `cfg`, or else from up to two above the root."""
        paths = [path for paths in self._paths.values() for path in paths]
        paths = [path for path in paths if path.stem in STANDARD_YAML_STEMS or is_class_list(path)]
        for parent in self._root.parents[:2]:
            if not paths:
                files = sorted(filter(Path.is_file, parent.glob("[!.]*")))
                paths = [path for path in files if read_yaml_if_relevant(path) or is_class_list(path)]
        return self._merge_files(paths) if paths else None

    def _merge_files(self, paths: Sequence[Path]) -> YoloConfig | str:
        try:
            for path in paths:
                if path not in self._configs:
                    self._configs[path] = read_class_list(path) if is_class_list(path) else read_yaml(path)
            return merge_configs([self._configs[path] for path in paths])
        except MfcError as error:
            return str(error)
