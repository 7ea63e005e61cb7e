"""Text in Graphviz's language, which a notebook shows as a picture."""

from __future__ import annotations

import html
import subprocess

_SECONDS_MAX = 30  # a layout's time grows much faster than the graph


class Dot(str):
    """The source of a picture. A notebook draws it if Graphviz's `dot` is installed."""

    __slots__ = ()

    def _repr_mimebundle_(self, include: object = None, exclude: object = None) -> dict[str, str]:  # noqa: ARG002
        try:
            shown = {"image/svg+xml": self._render()}
        except subprocess.TimeoutExpired:
            shown = self._source(f"Graphviz did not lay this graph out in {_SECONDS_MAX} seconds.")
        except subprocess.CalledProcessError as error:
            shown = self._source(f"Graphviz failed: {error.stderr}")
        except OSError:
            shown = self._source("Install Graphviz, with its dot program, to see a picture here.")
        return shown | {"text/plain": str(self)}

    def _render(self) -> str:
        svg = subprocess.run(
            ["dot", "-Tsvg"],
            input=self,
            capture_output=True,
            encoding="utf-8",
            timeout=_SECONDS_MAX,
            check=True,
        ).stdout
        return svg[svg.find("<svg") :]

    def _source(self, note: str) -> dict[str, str]:
        source = f"<details><summary>Source</summary><pre>{html.escape(self)}</pre></details>"
        return {"text/html": f"<p>{html.escape(note)}</p>{source}"}
