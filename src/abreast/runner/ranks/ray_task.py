"""What Ray runs for a rank: it unpacks the caller's own copy of the package, and starts a worker from it.

Ray's process never imports Abreast, so it does not matter whether a host has another copy, or none.
"""

import io
import zipfile
from collections.abc import Callable

from abreast.system.children import PACKAGE, package_sources


def packed_package() -> bytes:
    buffer = io.BytesIO()
    with zipfile.ZipFile(buffer, "w", zipfile.ZIP_DEFLATED) as archive:
        for path in package_sources():
            archive.writestr(f"abreast/{path.relative_to(PACKAGE).as_posix()}", path.read_bytes())
    return buffer.getvalue()


def make_task() -> Callable[..., list[object]]:
    """A local function travels by value. It must use no name from this module."""

    def abreast_rank(
        package: bytes, bootstrap: str, arguments: list[str], brief: bytes, variables: str
    ) -> list[object]:
        import io
        import json
        import os
        import subprocess
        import sys
        import tempfile
        import zipfile

        with tempfile.TemporaryDirectory(prefix="abreast-rank-") as folder:
            zipfile.ZipFile(io.BytesIO(package)).extractall(folder)
            command = [sys.executable, "-c", bootstrap, os.path.join(folder, "abreast"), "null", *arguments]
            environment = json.loads(variables) | dict(os.environ)
            with open(os.path.join(folder, "output"), "w+b") as output:
                status = subprocess.run(command, input=brief, stdout=output, stderr=output, env=environment).returncode
                output.seek(0)
                text = output.read().decode(errors="replace")
        print(text, end="", file=sys.stderr)
        return [status, text[-2000:]]

    return abreast_rank
