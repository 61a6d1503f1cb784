"""The images of each YOLO split: resolving the paths in `data.yaml` and in lists such as `train.txt`."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path, PurePosixPath

from mfc_np.data.annotations import Note
from mfc_np.data.file_index import FileIndex, iterate_tails, parse_path, path_exists
from mfc_np.data.files import has_image_suffix, list_visible_files, normalize_path
from mfc_np.data.formats import parsing
from mfc_np.data.formats.yolo_config import STANDARD_YAML_STEMS, YoloConfig, is_label_file
from mfc_np.data.layout import get_name_key, get_role, infer_splits
from mfc_np.errors import MfcError


@dataclass(frozen=True)
class YoloSplit:
    """The images that `path`, a YAML file or a list, assigns to a split."""

    path: Path
    name: str | None
    images: list[Path]


def find_splits(index: FileIndex, configs: Sequence[YoloConfig], notes: list[Note]) -> list[YoloSplit]:
    """Return the splits of the YAML files in a directory, and those of the lists that no YAML file is above."""
    splits = []
    declarations: dict[Path, tuple[Path, dict[str, list[Path]]]] = {}
    for config in configs:
        if locations := resolve_splits(config, index.root, notes):
            other_path, other_locations = declarations.setdefault(config.path.parent, (config.path, locations))
            if other_locations != locations:
                raise MfcError(f"{other_path} and {config.path} declare different splits; give one of these files")
            splits += list_splits(config, locations, index.root)
    text_paths = index.find_files(".txt")
    if not splits and not any(map(is_label_file, text_paths)):
        return []  # the lists belong to another format

    list_paths = [path for path in text_paths if _is_image_list(path) and declarations.keys().isdisjoint(path.parents)]
    names = infer_splits([(*path.parts[len(index.root.parts) : -1], path.stem) for path in list_paths])
    for path, name in zip(list_paths, names, strict=True):
        splits.append(YoloSplit(path, name, _read_image_list(path, index.root)))
    for split in splits:
        remedy = "give a data.yaml that names this list" if split.path.suffix == ".txt" else "give this file itself"
        for image in split.images:
            if image.parts[: len(index.root.parts)] != index.root.parts and path_exists(image):
                raise MfcError(f"{split.path}: it names {image.parent}, outside {index.root}; to read that, {remedy}")
    return splits


def list_splits(config: YoloConfig, locations: dict[str, list[Path]], root: Path) -> list[YoloSplit]:
    """Return the splits that have images. `locations` is the result of `resolve_splits`."""
    splits = []
    for name, paths in locations.items():
        images: list[Path] = []
        for path in paths:
            if path.is_dir():
                images += filter(has_image_suffix, list_visible_files(path))
            else:
                images += _read_image_list(path, config.path.parent, root)
        if images:
            splits.append(YoloSplit(config.path, name, list(dict.fromkeys(images))))
    return splits


def resolve_splits(config: YoloConfig, root: Path, notes: list[Note]) -> dict[str, list[Path]]:
    """Return the existing image directories and lists of each split."""
    resolved = _resolve_paths(config, root, notes)
    if not resolved and config.path.stem not in STANDARD_YAML_STEMS:
        return {}  # another program's YAML file, whose paths are not worth a note
    splits: dict[str, list[Path]] = {}
    for split, declared_paths in config.splits.items():
        missing_paths = [path for path in declared_paths if path not in resolved]
        notes += [(f"paths in {config.path.name} that are missing", f"{split}: {path}") for path in missing_paths]
        paths = [resolved[path] for path in declared_paths if path in resolved]
        # Ultralytics requires `val`, so a data set without splits declares its training images again.
        if paths and paths != splits.get("train"):
            splits[split] = paths
    return splits


def _resolve_paths(config: YoloConfig, root: Path, notes: list[Note]) -> dict[PurePosixPath, Path]:
    """Return the existing path for each declared path that has one.

    Local paths, which lie under `root`, come first: a copy of a data set may still declare the original's paths. A
    path outside `root` is returned only if no other path had to be replaced by a local one.
    """
    directory = config.path.parent
    literal_paths = {path: normalize_path(directory / path) for paths in config.splits.values() for path in paths}
    unchanged_paths = set(literal_paths.values())
    resolved: dict[PurePosixPath, Path] = {}
    for declared_path, literal_path in literal_paths.items():
        is_outside = path_exists(literal_path) and not literal_path.is_relative_to(root)
        bases = [directory, *(parent for parent in directory.parents if is_outside and parent.is_relative_to(root))]
        local_path = _find_local_path(declared_path, literal_path, bases, path_exists)
        if local_path and not (path_exists(literal_path) and local_path in unchanged_paths):
            resolved[declared_path] = local_path
    is_relocated = any(path != literal_paths[declared_path] for declared_path, path in resolved.items())

    declarations: dict[Path, PurePosixPath] = {}
    for declared_path, literal_path in literal_paths.items():
        if path_exists(literal_path) and (literal_path.is_relative_to(root) or not is_relocated):
            resolved.setdefault(declared_path, literal_path)
        if (path := resolved.get(declared_path)) is None:
            continue
        other = declarations.setdefault(path, declared_path)
        if literal_paths[other] != literal_path:
            raise MfcError(f"{config.path}: {other} and {declared_path} would both mean {path}; correct these paths")
        if path != literal_path and path_exists(literal_path):
            notes.append((f"paths in {config.path.name} replaced by the data set's own", f"{literal_path} by {path}"))
    return resolved


def _is_image_list(path: Path) -> bool:
    if not get_role(path.stem) or "imagesets" in map(get_name_key, path.parts[-3:]):
        return False
    return has_image_suffix(Path(parsing.read_first_line(path)))


def _read_image_list(list_path: Path, *roots: Path) -> list[Path]:
    """Return the images that a list names, relative to it or to one of `roots`. Missing ones stay as declared."""
    bases = [list_path.parent, *roots, list_path.parent / "images"]
    declared_paths = list(dict.fromkeys(map(parse_path, filter(None, parsing.read_lines(list_path)))))
    names_by_directory: dict[PurePosixPath, list[str]] = defaultdict(list)
    for path in declared_paths:
        names_by_directory[path.parent].append(path.name)
    directories = {}
    for declared_directory, names in names_by_directory.items():

        def has_image(directory: Path, names: Sequence[str] = names) -> bool:
            return any(path_exists(directory / name) for name in names)

        literal_path = normalize_path(list_path.parent / declared_directory)
        local_path = _find_local_path(declared_directory, literal_path, bases, has_image, allow_empty_tail=True)
        directories[declared_directory] = local_path or literal_path
    declarations: dict[Path, PurePosixPath] = {}
    for path in declared_paths:
        other = declarations.setdefault(directories[path.parent] / path.name, path)
        if other != path:
            raise MfcError(f"{list_path}: {other} and {path} would both mean {directories[path.parent] / path.name}")
    return list(declarations)


def _find_local_path(
    declared_path: PurePosixPath,
    literal_path: Path,
    bases: Sequence[Path],
    exists: Callable[[Path], bool],
    allow_empty_tail: bool = False,
) -> Path | None:
    """Return `literal_path` if it lies under the first of `bases`, or else the longest tail that exists under one."""
    if literal_path.is_relative_to(bases[0]) and exists(literal_path):
        return literal_path
    # A tail must keep the split's name: `val/images` is not `images`.
    parts = declared_path.parts
    min_length = 1 if parts and get_role(parts[-1]) else 2 if len(parts) > 1 and get_role(parts[-2]) else 0
    tails = [tail for tail in iterate_tails(declared_path) if len(tail.parts) >= max(min_length, not allow_empty_tail)]
    return next((base / tail for tail in tails for base in bases if exists(base / tail)), None)
