"""What a Jupyter kernel is running, and output that is replaced in place."""

import ast
import importlib
import inspect
import linecache
import sys
from typing import Any, NamedTuple


class Cell(NamedTuple):
    """One run of a notebook's cell.

    Attributes:
        execution: Tells this run from every other.
        identity: Stays the same when the cell is edited. Not every front end sends one.
        source: The cell's text.
    """

    execution: str
    identity: str | None
    source: str

    def is_same_cell(self, other: "Cell") -> bool:
        if self.identity and other.identity:
            return self.identity == other.identity
        return self.source == other.source


class LiveOutput:
    """An output of the running cell, which each `show` replaces. Another cell gets its own."""

    def __init__(self) -> None:
        self._handle: Any = None
        self._cell: Cell | None = None

    def show(self, by_mime_type: dict[str, str]) -> None:
        display = importlib.import_module("IPython.display").display
        earlier, self._cell = self._cell, running_cell()
        if self._handle is None or earlier != self._cell:
            self._handle = display(by_mime_type, raw=True, display_id=True)
        else:
            self._handle.update(by_mime_type, raw=True)


def in_notebook() -> bool:
    return _shell() is not None


def running_cell() -> Cell | None:
    """The cell that is running. None in a script, and in a widget's callback."""
    request = getattr(_shell(), "parent_header", None) or {}
    if "code" not in request.get("content", {}):
        return None
    metadata = request.get("metadata") or {}
    identity = metadata.get("cellId") or metadata.get("colab", {}).get("cell_id")
    return Cell(request["header"]["msg_id"], identity, request["content"]["code"])


def running_statement() -> str | None:
    """The cell's statement that led here, without its layout. None under a magic like `%%time`."""
    frame, namespace = inspect.currentframe(), _shell().user_global_ns
    while frame is not None:
        if frame.f_globals is namespace and not frame.f_code.co_flags & inspect.CO_OPTIMIZED:
            return _statement_at(frame.f_code.co_filename, frame.f_lineno)
        frame = frame.f_back
    return None


def _statement_at(filename: str, line: int) -> str | None:
    try:
        tree = ast.parse("".join(linecache.getlines(filename)))
    except SyntaxError:
        return None
    statements = (node for node in ast.walk(tree) if isinstance(node, ast.stmt))
    around = [node for node in statements if node.lineno <= line <= (node.end_lineno or 0)]
    simple = [node for node in around if not hasattr(node, "body")]
    return "; ".join(map(ast.unparse, simple)) or None


def _shell() -> Any:
    """A terminal's IPython has no kernel, and cannot show tables or pictures."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return shell if hasattr(shell, "kernel") else None
