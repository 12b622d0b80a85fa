"""Settings of the site that `make docs` builds. It loads nothing from the network."""

import os
import re

from sphinx.util.docutils import SphinxDirective

import evalkit

project = html_title = "evalkit"
release = evalkit.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "sphinx_click"]
html_theme = "furo"
html_show_copyright = html_show_sphinx = html_copy_source = False
myst_heading_anchors = 3
default_role = "literal"  # Docstrings quote code as Markdown does.
autodoc_default_options = {"members": True, "member-order": "bysource"}
autodoc_typehints = "none"
napoleon_use_ivar = True
toc_object_entries_show_parents = "hide"

# The pages at the repository's root, and the pages here that include them.
_INCLUDED = {
    "../README.md": "index.md",
    "../CHANGELOG.md": "changelog.md",
    "../CONTRIBUTING.md": "contributing.md",
    "../data/README.md": "data.md",
}


class Documented(SphinxDirective):
    """The docstrings of the public names that it lists."""

    has_content = True

    def run(self):
        lines = [".. currentmodule:: evalkit"]
        for name in " ".join(self.content).split():
            kind = "class" if isinstance(getattr(evalkit, name), type) else "function"
            lines.append(f".. auto{kind}:: {name}")
        return self.parse_text_to_nodes("\n".join(lines))


def _link_within_the_site(app, name, source):
    for outside, page in _INCLUDED.items():
        source[0] = source[0].replace(f"]({outside}", f"]({page}")


def _link_from_here(app, path, name, source):
    def moved(link):
        return f"]({os.path.normpath(path.parent / link[1]).removeprefix('../docs/')}"

    source[0] = re.sub(r"\]\((?!https?:|#)([^)#]+)", moved, source[0])
    _link_within_the_site(app, name, source)


def setup(app):
    app.add_directive("documented", Documented)
    app.connect("source-read", _link_within_the_site)
    app.connect("include-read", _link_from_here)
