"""How Sphinx builds the manual. `scripts/docs` runs it."""

import sys
from pathlib import Path

DOCS = Path(__file__).parent
sys.path[:0] = [str(DOCS / "_site"), str(DOCS.parent)]  # the reference describes this checkout

import milgpu  # noqa: E402

project = "milgpu"
release = milgpu.__version__
extensions = ["myst_parser", "sphinx.ext.autodoc", "sphinx.ext.napoleon", "reference"]
exclude_patterns = ["_site"]

myst_heading_anchors = 3  # the anchors that a git host gives, so that one link serves both
smartquotes_action = "D"  # only dashes; the quotes of a value such as "auto" must stay as they are typed
highlight_language = "text"

default_role = "code"  # the docstrings put code between single backticks
add_module_names = False
autoclass_content = "class"
autodoc_typehints = "none"  # the docstrings give types with their shapes
napoleon_google_docstring = False
napoleon_custom_sections = [("Attributes", "params_style")]
napoleon_use_param = False  # or Sphinx would make links of the words in "array of shape (bags,)"
strip_signature_backslash = True  # or a fitted attribute would lose its last underscore
napoleon_use_rtype = False
toc_object_entries_show_parents = "hide"

html_theme = "furo"
html_title = f"milgpu {release}"
html_static_path = ["_site/manual.css"]
html_css_files = ["manual.css"]
html_copy_source = False
html_show_copyright = False
html_theme_options = {"top_of_page_buttons": []}
