from setuptools import find_packages, setup

# conf/ lies beside the package in a checkout, and inside it once installed.
setup(
    packages=[*find_packages(include=["megarlhf*"]), "megarlhf.conf"],
    package_dir={"megarlhf.conf": "conf"},
    package_data={
        "megarlhf": ["py.typed"],
        "megarlhf.models.layers.cpp": ["*.cpp", "*.h"],
        "megarlhf.monitoring": ["*.html"],
        "megarlhf.conf": ["**/*.yaml", "**/*.json", "**/*.jinja", "**/*.jsonl", "**/*.py"],
    },
    include_package_data=False,
)
