"""Sphinx configuration. `make docs` builds the site, with one generated page per public name."""

import inspect
import re
import shutil
import sys
from pathlib import Path

from docutils import nodes
from sphinx import addnodes
from sphinx.application import Sphinx

sys.path.insert(0, str(Path(__file__).parents[1]))

import jaxkern
from docs import public_api

project = "jaxkern"
release = jaxkern.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon"]

html_theme = "furo"
html_title = f"jaxkern {release}"
html_show_copyright = False
myst_heading_anchors = 3
default_role = "literal"
smartquotes_action = "D"
toc_object_entries_show_parents = "hide"

# The docstrings give the types, with shapes.
autodoc_typehints = "none"
napoleon_google_docstring = False
# Types such as "array of shape (n,)" are prose, so they must not become cross-references.
napoleon_use_param = False
napoleon_use_rtype = False
napoleon_custom_sections = [("Attributes", "params_style")]

_QUALIFIED_NAMES = {
    alias: f"{namespace.__name__}.{name}"
    for namespace in public_api.NAMESPACES
    for name, value in public_api.get_exports(namespace).items()
    for prefix in [namespace.__name__.replace("jaxkern", "jk")]
    for alias in (f"{namespace.__name__}.{name}", f"{prefix}.{name}", f"{prefix}.{name}"[3:], name)
    # A single lowercase word, such as `edges` or `trace`, often names a variable instead.
    if not alias.isalpha() or not alias.islower()
}


def format_title(title: str) -> str:
    """Return a reStructuredText page title."""
    return f"{title}\n{'=' * len(title)}\n\n"


def format_object_page(qualified_name: str, value: object) -> str:
    """Return the reference page of one function or class."""
    module_name, _, name = qualified_name.rpartition(".")
    directive = "autoclass" if inspect.isclass(value) else "autofunction"
    page = format_title(name) + f".. currentmodule:: {module_name}\n\n.. {directive}:: {name}\n"
    for member_name, member in public_api.get_members(value).items():
        directive = "autoproperty" if public_api.is_property(member) else "automethod"
        page += f"\n   .. {directive}:: {member_name}\n"
    return page


def format_namespace_page(module_name: str, exports: dict[str, object]) -> str:
    """Return a table of the summaries of `exports`. autosummary would cut formulas at a period."""
    page = format_title(module_name) + f".. automodule:: {module_name}\n\n.. list-table::\n\n"
    for name, value in exports.items():
        summary = " ".join((value.__doc__ or "").partition("\n\n")[0].split())
        page += f"   * - :py:obj:`~{module_name}.{name}`\n     - {summary}\n"
    page += "\n.. toctree::\n   :hidden:\n\n"
    return page + "".join(f"   {module_name}.{name}\n" for name in exports)


def write_reference_pages(app: Sphinx) -> None:
    """Generate docs/reference/ from the exports of the public namespaces."""
    index = format_title("API reference") + ".. toctree::\n   :maxdepth: 1\n\n"
    pages = {}
    for namespace in public_api.NAMESPACES:
        module_name, exports = namespace.__name__, public_api.get_exports(namespace)
        index += f"   {module_name}\n"
        pages[module_name] = format_namespace_page(module_name, exports)
        for name, value in exports.items():
            pages[f"{module_name}.{name}"] = format_object_page(f"{module_name}.{name}", value)
    output_directory = Path(app.srcdir, "reference")
    shutil.rmtree(output_directory, ignore_errors=True)
    output_directory.mkdir()
    for name, text in (pages | {"index": index}).items():
        (output_directory / f"{name}.rst").write_text(text)


def escape_type_asterisks(*arguments: object) -> None:
    """Escape the asterisk in a type such as `default="rs*"`, which napoleon sets in italics."""
    *_, lines = arguments
    lines[:] = [line.replace('*"', r'\*"') if re.match(r"\w+ : ", line) else line for line in lines]


def link_public_names(app: Sphinx, doctree: nodes.document) -> None:
    """Link inline code that starts with a public name to its reference page.

    The Markdown sources then need no Sphinx roles, and stay readable in the repository.
    """
    for literal in list(doctree.findall(nodes.literal)):
        target = _QUALIFIED_NAMES.get(literal.astext().partition("(")[0])
        is_linked = isinstance(
            literal.parent, nodes.reference | nodes.title | addnodes.pending_xref
        )
        if target and not is_linked:
            link = addnodes.pending_xref(
                "", literal.deepcopy(), refdomain="py", reftype="obj", reftarget=target
            )
            literal.replace_self(link)


def setup(app: Sphinx) -> None:
    """Register the hooks. Sphinx calls this function by name."""
    app.connect("builder-inited", write_reference_pages)
    app.connect("autodoc-process-docstring", escape_type_asterisks, priority=0)
    app.connect("doctree-read", link_public_names)
