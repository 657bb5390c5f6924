from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="rldata-vl",
    version="0.1.0",
    description="The data layer for reinforcement learning on vision-language models",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.10",
    packages=find_packages(include=["rldata", "rldata.*"]),
    package_data={"rldata": ["py.typed", "report/*.html"]},
    install_requires=[
        "av>=17",
        "filelock>=3.12",
        "fsspec",
        "jinja2>=3.1.6",
        "math-verify",
        "numpy",
        "omegaconf>=2.3",
        "pillow>=11",
        "pyarrow>=19",
        "pydantic>=2.7",
        "qwen-vl-utils>=0.0.14",
        "requests",
        "torch>=2.6",
        "torchdata>=0.11",
        "torchvision",
        "tqdm",
        "transformers>=4.57",
        "xxhash",
    ],
    extras_require={
        "dev": [
            "import-linter",
            "mypy",
            "pytest",
            "pytest-xdist",
            "ruff",
            "tensorboard",
            "types-PyYAML",
            "types-requests",
            "types-tqdm",
        ],
    },
)
