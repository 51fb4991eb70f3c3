"""The page as a whole: the verdict, the panels, a search and a device's field, and the tree."""

import json
from importlib import resources

from llm_jax.analysis.inspect.findings import Findings
from llm_jax.analysis.inspect.page import panels, tree
from llm_jax.analysis.inspect.page.escaping import text
from llm_jax.analysis.inspect.page.pictures import Painter

_PAGE_STYLE = "html { color-scheme: light dark; background: light-dark(#fff, #14171e); } body { margin: 0; }"
# A notebook is to leave dollar signs and key presses to the page.
_FOR_NOTEBOOKS = 'class="llm-jax-page tex2jax_ignore mathjax_ignore" data-lm-suppress-shortcuts="true"'


def document(report: Findings) -> str:
    head = '<meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">'
    head += f"<title>{text(report.name)} on {text(report.mesh_text)}</title><style>{_PAGE_STYLE}</style>"
    return f'<!doctype html>\n<html lang="en"><head>{head}</head><body>{fragment(report)}</body></html>\n'


def fragment(report: Findings) -> str:
    """Its styles and its script reach nothing outside it, and it has no ids, so that a notebook can hold several."""
    painter = Painter(report)
    mesh = json.dumps({"axes": list(report.mesh.items()), "ids": report.device_ids.ravel().tolist()})
    remarks = [f'<p class="warning">{text(warning)}</p>' for warning in report.warnings]
    remarks += [f'<p class="note">{text(note)}</p>' for note in report.notes]
    return f"""<div {_FOR_NOTEBOOKS} data-mesh="{text(mesh)}">
<style>{_file("page.css")}</style>
<h1>{text(report.name)} <small>{report.parameters_text} on {text(report.mesh_text)}</small></h1>
{panels.verdict(report.verdict) if report.verdict else ""}
<div class="remarks">{"".join(remarks)}</div>
<div class="panels">{panels.largest(report)}{panels.replicated(report)}</div>
<div class="panels">{panels.devices(painter)}{panels.totals(report)}{panels.costs(report)}</div>
{_toolbar(report)}
<div class="tree">{tree.draw(report.leaves, painter)}</div>
<div class="tip" role="tooltip" hidden></div>
<script>{{\n{_file("mesh.js")}{_file("picture.js")}{_file("page.js")}}}</script></div>"""


def _file(name: str) -> str:
    return (resources.files(__package__) / name).read_text("utf-8")


def _toolbar(report: Findings) -> str:
    """The script shows it, since it does nothing without one."""
    ids = report.device_ids
    search = '<input type="search" placeholder="part of a path" autocapitalize="off" spellcheck="false">'
    device = f'<input type="number" min="{ids.min()}" max="{ids.max()}">'
    return (
        '<div class="toolbar" hidden>'
        f'<label class="search">Search {search}</label><label>Device {device}</label>'
        '<p><output class="found"></output><output class="place"></output></p></div>'
    )
