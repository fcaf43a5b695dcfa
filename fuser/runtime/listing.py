"""What a notebook shows for a kernel: what it takes of the GPU, and its CUDA in colour.

The styles are inline and bring their own background. Where they are stripped, plain text is left.
"""

from __future__ import annotations

import html
from typing import ClassVar

import pygments
from pygments.formatters import HtmlFormatter
from pygments.lexers import CudaLexer
from pygments.style import Style
from pygments.token import Comment, Keyword, Name, String

_MOST_LINES = 600
_CARD = "background:#fff;color:#1f2328;border:1px solid #d0d7de;border-radius:6px;padding:10px 14px"
_CODE = (
    "background:#f6f8fa;color:#1f2328;font-size:12px;line-height:1.4;white-space:pre;"
    "max-height:36em;overflow:auto;margin:8px 0;padding:8px"
)


class _Colours(Style):
    """Few, because each coloured word adds to the size of a stored notebook."""

    styles: ClassVar = {
        Comment: "#656d76",
        Keyword: "#cf222e",
        Keyword.Reserved: "#1f2328",  # the lexer counts our variable `thread` among them
        Keyword.Type: "#0550ae",
        Name.Builtin: "#8250df",
        String: "#116329",
    }


def kernel_listing(name: str, target: str, facts: list[str], cuda: str) -> str:
    start = cuda.rfind("\n\n", 0, cuda.index('extern "C"')) + 1
    helpers, function = cuda[:start], cuda[start:]
    return (
        f'<div style="{_CARD}"><b>{html.escape(name)}</b> for {target}<br>'
        f"{html.escape(' · '.join(facts))}{_highlighted(function)}"
        f"<details><summary>The definitions above it</summary>{_highlighted(helpers)}</details>"
        "</div>"
    )


def _highlighted(source: str) -> str:
    lines = source.strip().splitlines()
    if (more := len(lines) - _MOST_LINES) > 0:
        lines[_MOST_LINES:] = [f"// kernel.cuda has {more} more lines here."]
    formatter = HtmlFormatter(style=_Colours, noclasses=True, nowrap=True)
    code = pygments.highlight("\n".join(lines), CudaLexer(), formatter)
    return f'<pre style="{_CODE}">{code}</pre>'
