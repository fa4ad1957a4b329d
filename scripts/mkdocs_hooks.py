"""Adds to the site the files outside docs/ that its pages link to.

A link such as ../examples/python/captions.py works on a git host as it stands. In the site it leads
to a page that shows the file. A link to a file that does not exist is left for mkdocs to report.
"""

import os
import re
from collections.abc import Iterator
from pathlib import Path

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files, InclusionLevel
from mkdocs.structure.pages import Page

ROOT = Path(__file__).resolve().parents[1]
DOCS = ROOT / "docs"
LINK = re.compile(r"(?<=\]\()[^\s()#:]+(?=(?:#[^\s()]*)?\))")
IMAGES = (".png", ".jpg", ".svg")
SOURCES = (".cpp", ".h", ".md", ".py", ".sh", ".toml", ".txt")  # What a folder's page lists.


def _target(link: str, folder: Path) -> Path | None:
    path = (folder / link).resolve()
    return path if path.exists() and path.is_relative_to(ROOT) else None


def _place(path: Path) -> str:
    """Where a file of the repository lies in the site."""
    if path.is_relative_to(DOCS):
        return "index.md" if path == DOCS else str(path.relative_to(DOCS))
    place = f"repository/{path.relative_to(ROOT)}"
    return place if path.suffix in (".md", *IMAGES) else f"{place}.md"


def _markdown(path: Path) -> str:
    if path.suffix == ".md":
        return path.read_text()
    title = f"# {path.relative_to(ROOT)}\n\n"
    if path.is_dir():
        files = sorted(file.name for file in path.iterdir() if file.suffix in SOURCES)
        return title + "".join(f"- [{name}]({path.name}/{name})\n" for name in files)
    return f"{title}````{path.suffix[1:]}\n{path.read_text()}````\n"


def _linked(path: Path) -> Iterator[Path]:
    if path.suffix == ".md" or path.is_dir():
        yield from filter(None, (_target(it, path.parent) for it in LINK.findall(_markdown(path))))


def _with_links_of_the_site(markdown: str, source: Path) -> str:
    def relink(link: re.Match[str]) -> str:
        target = _target(link[0], source.parent)
        return os.path.relpath(_place(target), Path(_place(source)).parent) if target else link[0]

    return LINK.sub(relink, markdown)


def on_files(files: Files, config: MkDocsConfig) -> Files:
    waiting = [DOCS / file.src_uri for file in files.documentation_pages()]
    while waiting:
        for path in _linked(waiting.pop()):
            if path.is_relative_to(DOCS) or files.get_file_from_path(_place(path)):
                continue
            content: str | bytes
            if path.suffix in IMAGES:
                content = path.read_bytes()
            elif path.suffix == ".md" or path.is_dir():
                content = _with_links_of_the_site(_markdown(path), path)
            else:
                content = _markdown(path)
            unlisted = InclusionLevel.NOT_IN_NAV
            files.append(File.generated(config, _place(path), content=content, inclusion=unlisted))
            waiting.append(path)
    return files


def on_page_markdown(markdown: str, page: Page, **_: object) -> str:
    if page.file.generated_by:
        return markdown
    return _with_links_of_the_site(markdown, DOCS / page.file.src_uri)
