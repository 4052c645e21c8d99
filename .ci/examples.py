"""Run every example: the docstrings, the Python blocks of the README and manual, the notebooks."""

import contextlib
import doctest
import importlib
import pkgutil
import re
import tempfile
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import nbclient
import nbformat
import optax

import jaxcontract as jc

ROOT = Path(__file__).resolve().parent.parent


def run_docstrings() -> None:
    names = {"jax": jax, "jnp": jnp, "optax": optax, "jc": jc}
    modules = [m.name for m in pkgutil.walk_packages(jc.__path__, "jaxcontract.")]
    modules.remove("jaxcontract.__main__")
    results = [doctest.testmod(importlib.import_module(name), globs=names) for name in modules]
    failed, attempted = map(sum, zip(*results, strict=True))
    print(f"docstrings: {attempted} lines run, {failed} wrong")
    if failed or not attempted:
        raise SystemExit(1)


def run_page(path: Path) -> None:
    blocks = re.findall(r"^```python\n(.*?)^```", path.read_text("utf-8"), re.DOTALL | re.MULTILINE)
    exec(compile("\n".join(blocks), path, "exec"), {"__name__": "__main__"})


def run_notebook(path: Path) -> None:
    nbclient.NotebookClient(nbformat.read(path, as_version=4), timeout=600).execute()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        run_docstrings()
        for path in sorted(
            [*ROOT.glob("README.md"), *ROOT.glob("docs/*.md"), *ROOT.glob("notebooks/*.ipynb")]
        ):
            start = time.monotonic()
            (run_page if path.suffix == ".md" else run_notebook)(path)
            print(f"{path.relative_to(ROOT)}: ran in {time.monotonic() - start:.0f} s", flush=True)
