"""What `tf-mixed install-horovod` does."""

from __future__ import annotations

import os
import sys
from pathlib import Path

from tf_mixed.cli.horovod_setup import build, loopback


def install(source: Path | None = None, rebuild: bool = False) -> None:
    environment = build.build_environment(os.environ)
    folder = build.cache_folder(environment)
    wheel = None if rebuild else next(folder.glob("horovod-*.whl"), None)
    if wheel is None:
        print(f"Building Horovod {build.VERSION}. That takes a few minutes, once.")
        wheel = build.build_wheel(folder, environment, source)
    else:
        print(f"Using the wheel in {folder}.")
    log = folder / "install.log"
    log.write_bytes(b"")
    # The first call replaces a build of the same version, and the second adds what it needs.
    replace = [*build.PIP, "install", "--force-reinstall", "--no-deps", str(wheel)]
    build.run("Installing Horovod", replace, os.environ, log)
    # `horovodrun` imports distutils, which from Python 3.12 on only setuptools has.
    requirements = [*build.PIP, "install", str(wheel), "setuptools"]
    build.run("Installing its requirements", requirements, os.environ, log)
    test = loopback.command(2, [sys.executable, "-m", "tf_mixed.cli.horovod_setup.self_test"])
    build.run("Training on two ranks", test, os.environ, log)
    print("Horovod is installed, and two ranks trained to identical weights.")
