import pytest

from tracer.config.options import resolve


@pytest.fixture
def options_with(tmp_path):
    """Options for scratch folders, from a config file with that content."""

    def build(content=b"", environment=None, **flags):
        (tmp_path / "bin").mkdir(exist_ok=True)
        config = tmp_path / "config.toml"
        config.write_bytes(content if isinstance(content, bytes) else content.encode())
        folders = {"MESH_HOME": "mesh", "MESH_BIN_DIR": "bin", "MESHTRACE_STATE": "state"}
        exported = {name: str(tmp_path / folder) for name, folder in folders.items()}
        return resolve({"config": str(config), **flags}, exported | (environment or {}))

    return build
