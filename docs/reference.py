"""A MkDocs hook that lists every public name in api.md, grouped by the folder or file that defines it."""

import inspect
from pathlib import Path
from typing import Any

import jragged

MARKER = "<!-- docs/reference.py lists every public name here. -->"

# The sections, in order, by their source's path in the package. A source that is not here gets a section at the end.
TITLES = {
    "_ragged": "The type",
    "_asarray.py": "Building",
    "_ops/building": "Building",
    "_ops/reducing": "Reductions",
    "linalg.py": "Reductions",
    "_ops/along": "Along rows",
    "_ops/selecting": "Selecting",
    "_ops/reshaping": "Reshaping, joining and padding",
    "_mapping.py": "Mapping",
    "_fusing.py": "Mapping",
    "_ops/elements/compare.py": "Comparing arrays",
    "random.py": "Random numbers",
    "nn": "Neural networks",
    "_files": "Files and batches",
    "_interop": "Other libraries",
    "_sharding.py": "Sharding",
    "_checked.py": "Checks",
    "_core": "Settings",
    "testing.py": "Testing",
    "_ops/elements": "Elementwise",
}


def _source(value: Any) -> Path:
    """The file that defines `value`, inside the package. `__module__` is "jragged" for public names, and no help."""
    if inspect.isclass(value):
        value = next(member for name, member in vars(value).items() if inspect.isfunction(member) and name[0] != "_")
    file = inspect.getfile(inspect.unwrap(value))
    return Path(file).relative_to(Path(jragged.__file__).parent)


def _title(source: Path) -> str:
    for path in (source, *source.parents):
        if path.as_posix() in TITLES:
            return TITLES[path.as_posix()]
    return (source.parent.name or source.stem).strip("_").replace("_", " ").capitalize()


def sections() -> dict[str, list[str]]:
    """The public names under each title. A public module stands for its own public names."""
    found: dict[str, list[str]] = {title: [] for title in TITLES.values()}
    for name in jragged.__all__:  # type: ignore[attr-defined]
        value = getattr(jragged, name)
        names = [f"{name}.{inner}" for inner in value.__all__] if inspect.ismodule(value) else [name]
        found.setdefault(_title(_source(value)), []).extend(names)
    return {title: names for title, names in found.items() if names}


def on_page_markdown(markdown: str, **_: Any) -> str:
    """Replace the marker by one mkdocstrings directive for each name."""
    if MARKER not in markdown:
        return markdown
    lines = []
    for title, names in sections().items():
        lines += [f"## {title}", *(f"::: jragged.{name}" for name in names)]
    return markdown.replace(MARKER, "\n\n".join(lines))
