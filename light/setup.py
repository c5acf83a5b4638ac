"""The light install: the same code, with only the libraries that a packed model needs."""

from pathlib import Path

from setuptools import setup
from setuptools.config.setupcfg import read_configuration

here = Path(__file__).resolve().parent
libraries = (here / "libraries.txt").read_text(encoding="utf-8").split()
full = read_configuration(here.parent / "setup.cfg")
described, options = full["metadata"], full["options"]
setup(
    **{key: described[key] for key in ("name", "version", "description", "license")},
    **{key: options[key] for key in ("packages", "package_data", "entry_points")},
    python_requires=str(options["python_requires"]),
    package_dir={package: f"../{folder}" for package, folder in options["package_dir"].items()},
    # The versions are those of the full install.
    install_requires=[
        each for each in options["install_requires"] if each.partition(">")[0] in libraries
    ],
)
