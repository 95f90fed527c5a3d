import pytest

from downslope.data import records, scratch


@pytest.fixture
def save(tmp_path):
    def save(content, name="data.csv"):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return path

    return save


@pytest.fixture
def small_blocks(monkeypatch):
    """Make a small file take the routes of a huge one."""
    monkeypatch.setattr(records, "BLOCK_SIZE", 256)
    monkeypatch.setattr(scratch, "MEMORY_LIMIT", 1024)
