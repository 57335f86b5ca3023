"""The list of settings, for `--help` and the manual, written from the schema."""

from collections.abc import Iterator

from megarlhf.config.schema import Config, leaves


def entries() -> Iterator[tuple[str, str, str]]:
    """Each key, with its default as a user would type it, and its meaning."""
    for key, value, entry in leaves(Config()):
        default = {"None": "null", "True": "true", "False": "false"}.get(str(value), str(value).replace(" ", ""))
        choices = ", ".join(f"`{choice}`" for choice in entry.metadata["valid"].get("choices", ()))
        yield key, default, entry.metadata["meaning"] + (f" One of {choices}." if choices else "")


def describe_settings() -> str:
    return "settings:\n" + "\n".join(f"  {key}={default}\n      {meaning}" for key, default, meaning in entries())


def markdown_table() -> str:
    rows = "".join(f"| `{key}` | `{default}` | {meaning} |\n" for key, default, meaning in entries())
    return f"| Key | Default | Meaning |\n|---|---|---|\n{rows}"


if __name__ == "__main__":
    print(markdown_table(), end="")
