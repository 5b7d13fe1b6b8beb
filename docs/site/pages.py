"""MkDocs hooks that add the README, the notebooks and the API reference to the site."""

import enum
import inspect
import json
import re
from pathlib import Path
from types import ModuleType
from typing import Any

from mkdocs.config.defaults import MkDocsConfig
from mkdocs.structure.files import File, Files
from nbconvert import MarkdownExporter

import jaxsim as js
from jaxsim.methods.method import Method

ROOT = Path(__file__).parents[2]
NOTEBOOKS = {f"notebooks/{path.stem}.md": path for path in sorted(ROOT.glob("notebooks/*.ipynb"))}
MODULES = {"js": js} | {
    f"js.{name}": getattr(js, name) for name in js.__all__ if inspect.ismodule(getattr(js, name))
}
# Links are written to work in the repository, whose layout is not the site's.
RELINKS = {
    r"\]\(docs/": "](",
    r"\]\((?:\.\./)?notebooks/([\w-]+)\.ipynb": r"](notebooks/\1.md",
    r"\]\((?:\.\./)?notebooks/?\)": "](case-studies.md#the-tour)",
    r"\]\((?:\.\./)?CHANGELOG\.md": "](changelog.md",
    r"\]\(\.\./README\.md": "](index.md",
}
README = (ROOT / "README.md").read_text(encoding="utf-8")
PAGES = sorted(ROOT.glob("docs/*.md"))
MANUAL = "".join(path.read_text(encoding="utf-8") for path in PAGES)


def documented(member: Any) -> list[str]:
    """The attributes that the manual or the docstring speaks of. The rest are internal."""
    if not inspect.isclass(member) or issubclass(member, Method):
        return []
    if issubclass(member, enum.Enum):
        return list(member.__members__)
    return sorted(set(re.findall(r"[.`]([a-zA-Z]\w*)", MANUAL + (member.__doc__ or ""))))


def reference(prefix: str, module: ModuleType) -> str:
    entries = [f"# {prefix}", inspect.getdoc(module) or ""]
    for name in module.__all__:
        member = getattr(module, name)
        if not inspect.ismodule(member):
            shown = documented(member)
            options = {"heading": f"{prefix}.{name}", "toc_label": name}
            options |= {"members": shown, "inherited_members": bool(shown)}
            entries.append(
                f"::: {member.__module__}.{member.__name__}\n    options: {json.dumps(options)}"
            )
    return "\n\n".join(entries)


def notebook_files(page: str, path: Path) -> dict[str, str | bytes]:
    """A notebook's page, with its stored figures and the notebook itself to download."""
    text, made = MarkdownExporter().from_filename(str(path), {"output_files_dir": path.stem})
    text = re.sub(r"\]\(([\w-]+)\.ipynb", r"](\1.md", text).replace("](../docs/", "](../")
    return {
        page: f"{text}\n\n[Download this notebook]({path.name})",
        f"notebooks/{path.name}": path.read_bytes(),
        **{f"notebooks/{name}": figure for name, figure in made["outputs"].items()},
    }


def on_config(config: MkDocsConfig) -> None:
    listed = re.findall(r"^\| \[.*?\]\(docs/([\w-]+\.md)\)", README, re.MULTILINE)
    pages = dict.fromkeys([*listed, *(path.name for path in PAGES)])  # in the README's order
    sections = {
        "Manual": [page for page in pages if page not in config.nav],
        "Notebooks": list(NOTEBOOKS),
        "Reference": [{prefix: f"reference/{prefix}.md"} for prefix in MODULES],
    }
    for entry in config.nav:
        for title in sections.keys() & (entry if isinstance(entry, dict) else ()):
            entry[title] = sections[title]


def on_files(files: Files, config: MkDocsConfig) -> None:
    made: dict[str, str | bytes] = {
        "index.md": README,
        "changelog.md": (ROOT / "CHANGELOG.md").read_bytes(),
    }
    for prefix, module in MODULES.items():
        made[f"reference/{prefix}.md"] = reference(prefix, module)
    for page, path in NOTEBOOKS.items():
        made |= notebook_files(page, path)
    for name, content in made.items():
        files.append(File.generated(config, name, content=content))


def on_page_markdown(markdown: str, **_: Any) -> str:
    for pattern, replacement in RELINKS.items():
        markdown = re.sub(pattern, replacement, markdown)
    return markdown
