import re
from pathlib import Path

from setuptools import find_packages, setup

ROOT = Path(__file__).parent
SOURCE = (ROOT / "tf_mixed" / "__init__.py").read_text(encoding="utf-8")
PLOT = ["matplotlib>=3.8"]
DEMO = ["scikit-learn>=1.4"]
PRETRAINED = ["huggingface_hub", "safetensors", "tokenizers<1"]
NOTEBOOKS = ["ipykernel", "ipyparallel", "mpi4py"]
READERS = ["netCDF4", "pillow>=10", "pycocotools", "pydantic>=2.4", "xarray"]
COURSE = [*PLOT, *DEMO, *PRETRAINED, *NOTEBOOKS, *READERS]
DOCS = ["mkdocs>=1.6,<2", "mkdocstrings[python]>=0.26"]

setup(
    name="tf-mixed",
    version=re.search(r'__version__ = "(.+)"', SOURCE)[1],
    description="Safe float16 training for TensorFlow and Keras 3, on one GPU or a cluster",
    long_description=(ROOT / "README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.11",
    packages=[*find_packages(include=["tf_mixed", "tf_mixed.*"]), "tf_mixed_cli"],
    package_dir={"tf_mixed_cli": "tf_mixed/cli"},  # its docstring says why
    package_data={"tf_mixed": ["py.typed"], "tf_mixed.cli.horovod_setup": ["*.cc"]},
    install_requires=["tensorflow>=2.20", "keras>=3.12", "numpy", "packaging", "rich"],
    extras_require={
        "plot": PLOT,
        "demo": DEMO,
        "course": COURSE,
        "docs": DOCS,
        # cuDNN 9.11 dropped the V100 and all older cards. Pip 24 would read "v100" as a version.
        "volta": ["tensorflow[and-cuda]", "nvidia-cudnn-cu12<9.11"],
        "bench": ["jax>=0.10", "torch==2.13.0"],
        "test": [
            *COURSE,
            *DOCS,
            # The newest that `tf_mixed/environment.py` calls tested. Raise both together.
            "keras<3.17",
            "tensorflow<2.23",
            "grimp",
            "hypothesis",
            "jax",
            "mypy",
            "nbclient",
            "pytest",
            "pytest-xdist",
            "ruff",
            "scipy",
            "tensorboard",
        ],
    },
    entry_points={"console_scripts": ["tf-mixed = tf_mixed_cli:main"]},
    classifiers=[
        "Programming Language :: Python :: 3",
        "Topic :: Scientific/Engineering :: Artificial Intelligence",
        "Typing :: Typed",
    ],
)
